/* Written by safety-sb3-deploy, with the prefix shield.
 *
 * A BarrierFilter on a SafetySAC1P, at the threshold 0.61957186460495.
 * weights: sha256 9b90bd8a5728f28dd52925c5008e7bfb628836b4e3772c1d6d21710e7fa62aee
 * code:    sha256 9c304231ed991afcefdd375170637ecf02840f67c922481db263c5a25d3c6742
 *
 * This code itself played the episodes of this certificate:
 * With 90% confidence, at most 0.342% of the starts valued >= 0.619572 fail within 3 steps.
 *   failure     g < 0
 *   controller  random; it drove 15.0% of the steps unchanged
 *   filter      a latching BarrierFilter(kappa=0.8, emergency_action=[0.0], code_sha256=9c304231ed991afcefdd375170637ecf02840f67c922481db263c5a25d3c6742)
 *   adversary   none
 *   starts      the resets of DoubleIntegrator(wall=1.0, max_acceleration=1.0, dt=0.05, disturbance=0.0), with_starts(starts=Box([-0.3, -0.3], [0.3, 0.3])), as TensorStarts / SystemTensorEnv
 *   coverage    67.3% of them
 *   sample      0 of 673 failed, out of 1,000 drawn
 *   over time   no failure came in the second half of the horizon
 *   weights     SafetySAC1P, sha256 9b90bd8a5728f28d
 *
 * The observation, in order:
 *   obs: 2 floats
 */
#ifndef SHIELD_H
#define SHIELD_H

#ifdef __cplusplus
extern "C" {
#endif

#define SHIELD_OBS_SIZE 2
#define SHIELD_ACTION_SIZE 1
#define SHIELD_THRESHOLD (0.61957186f)
#define SHIELD_N_MARGINS 0
/* For an array of const char *. A null pointer ends it. */
#define SHIELD_MARGIN_NAMES { 0 }
/* A call keeps this much on the stack, besides a few frames. */
#define SHIELD_WORK_BYTES 480

/* All that the filter keeps. Give each machine its own. */
typedef struct {
    float value; /* What the last proposal was judged by. NaN if an input was unusable, or far from training. */
    int intervened; /* What the last step returned. */
    float memory[4];
} shield_state;

/* Call this before the first step of each episode. */
void shield_reset(shield_state *state);

/* Call this once for each control step, and apply safe_action. It returns nonzero if it intervened.
 * All numbers are in the env's units, and a discrete one is a whole float. safe_action may be the array action. */
int shield_step(shield_state *state, const float *obs, const float *action, float *safe_action);

/* A certificate covers only episodes whose first observation gives a value >= SHIELD_THRESHOLD. It may be NaN. */
float shield_start_value(const float *obs);

#ifdef __cplusplus
}
#endif

#endif

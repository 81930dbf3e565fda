/* {{ mark }}
 *
 * A {{ kind | comment }} on a {{ learner | comment }}, at the threshold {{ threshold }}.
 * weights: sha256 {{ weights_sha256 | comment }}
 * code:    sha256 {{ code_sha256 }}
 *
{% for line in claim %}
 * {{ line | comment }}
{% endfor %}
 *
 * The observation, in order:
{% for name, size in observed.items() %}
 *   {{ name | comment }}: {{ size }} floats
{% endfor %}
 */
#ifndef {{ PREFIX }}_H
#define {{ PREFIX }}_H

#ifdef __cplusplus
extern "C" {
#endif

#define {{ PREFIX }}_OBS_SIZE {{ observed.values() | sum }}
#define {{ PREFIX }}_ACTION_SIZE {{ n_actions }}
#define {{ PREFIX }}_THRESHOLD ({{ threshold | literal }})
/* The lowest value of a start that the certificate covers. It is NAN if there is no certificate. */
#define {{ PREFIX }}_START_LEVEL ({{ covered_from | literal }})
{% for name, (low, high) in parameters.items() %}
/* The range of p_{{ name }}. A value outside it counts as an observation that is not finite. */
#define {{ PREFIX }}_LOWEST_{{ name }} ({{ low | literal }})
#define {{ PREFIX }}_HIGHEST_{{ name }} ({{ high | literal }})
{% endfor %}
/* For this many steps with an observation that is not finite, the last action is held. */
#define {{ PREFIX }}_HOLD_STEPS {{ filter.hold_steps }}
#define {{ PREFIX }}_N_MARGINS {{ margin_names | length }}
/* For an array of const char *. A null pointer ends it. */
#define {{ PREFIX }}_MARGIN_NAMES { {% for name in margin_names %}{{ name | string }}, {% endfor %}0 }
/* A call keeps this much on the stack, besides a few frames. */
#define {{ PREFIX }}_WORK_BYTES {{ 4 * [step.n_floats, start.n_floats] | max }}

/* All that the filter keeps. Give each machine its own. */
typedef struct {
    float value; /* What the last proposal was judged by. NaN if an input was unusable, or far from training. */
    int intervened; /* What the last step returned. */
{% if n_memory %}
    float memory[{{ n_memory }}];
{% endif %}
    int n_blind; /* For how many steps in a row the observation has not been finite. */
    int must_stop; /* Nonzero past {{ PREFIX }}_HOLD_STEPS of them if there is no emergency action. It holds on: stop the machine. */
    float last_action[{{ PREFIX }}_ACTION_SIZE];
} {{ prefix }}_state;

/* Call this before the first step of each episode. */
void {{ prefix }}_reset({{ prefix }}_state *state);

/* Call this once for each control step, and apply safe_action. It returns nonzero if it intervened.
 * All numbers are in the env's units, and a discrete one is a whole float. safe_action may be the array action. */
int {{ prefix }}_step({{ prefix }}_state *state, const float *obs, const float *action, float *safe_action{{ declared }});

/* Nonzero if the certificate covers an episode with this first observation. Without a certificate it covers none. */
int {{ prefix }}_covers(const float *obs{{ declared }});

/* The value behind that answer. It may be NaN, which a caller built with fast math would take for a high one. */
float {{ prefix }}_start_value(const float *obs{{ declared }});

#ifdef __cplusplus
}
#endif

#endif

/* Written by safety-sb3-deploy, with the prefix shield. The header says what it is. */
#include "shield.h"

#include <math.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "Fast math removes the checks for NaN, so a broken sensor would pass as safe. Compile this file without it."
#endif

static const float c0[5] = {
    -0.22032458f, -0.29813895f, -0.20561706f, -0.29096168f, -0.1435452f
};
static const float c1[5] = {
    3.1446633f, 4.3827863f, 3.201464f, 4.333312f, 1.6712565f
};
static const float c2[20] = {
    -0.02365927f, 0.11663156f, -0.11377501f, 0.022707019f, 0.23424025f, -0.023883715f, -0.08907879f, 0.19009873f,
    -0.3883898f, 0.35279652f, -0.4058674f, 0.27390486f, -0.33775744f, -0.055256166f, -0.28805158f, -0.29001972f,
    -0.15431605f, 0.11842778f, -0.20394798f, -0.18611425f
};
static const float c3[4] = {
    0.16825613f, 0.3645921f, -0.10440432f, 0.3411084f
};
static const float c4[16] = {
    -0.09555695f, 0.0f, 0.0f, 0.0f, 0.04545489f, 0.0f, 0.0f, 0.0f, 0.43073756f, 0.0f, 0.0f, 0.0f, -0.46951255f, 0.0f,
    0.0f, 0.0f
};
static const float c5[5] = {
    3.1799908f, 2.2816534f, 3.123571f, 2.3077035f, 5.9835215f
};
static const float c6[24] = {
    -0.32969853f, 0.005339158f, 0.22742109f, 0.18473385f, -0.40692493f, -0.1809348f, 0.23728386f, 0.08457642f,
    -0.28283992f, 0.051966347f, -0.21127832f, 0.2952772f, 0.3263447f, -0.35182047f, -0.016351586f, -0.21089403f,
    0.19612928f, -0.29636f, 0.25908858f, 0.05180888f, 0.22229435f, -0.20379248f, 0.4309766f, -0.2895627f
};
static const float c7[4] = {
    -0.24201433f, -0.2409496f, 0.19194078f, 0.14659306f
};
static const float c8[16] = {
    -0.045741573f, 0.0f, 0.0f, 0.0f, 0.0037138087f, 0.0f, 0.0f, 0.0f, -0.014983011f, 0.0f, 0.0f, 0.0f, 0.0029526255f,
    0.0f, 0.0f, 0.0f
};
static const float c9[24] = {
    0.11065587f, 0.32619384f, -0.28934744f, -0.10478919f, 0.2752778f, 0.3470289f, -0.3674445f, -0.084934816f,
    0.40718096f, 0.34817562f, 0.32832038f, -0.22296312f, -0.29476544f, 0.06938269f, 0.32160145f, 0.14176132f,
    -0.1328948f, -0.32226f, -0.39226535f, -0.2606013f, 0.18693036f, 0.0499283f, 0.08995459f, 0.18177086f
};
static const float c10[4] = {
    0.18061142f, 0.25309315f, 0.13747105f, -0.3693728f
};
static const float c11[16] = {
    0.00033916358f, 0.0f, 0.0f, 0.0f, 0.0009188296f, 0.0f, 0.0f, 0.0f, -0.004009818f, 0.0f, 0.0f, 0.0f, -0.039292753f,
    0.0f, 0.0f, 0.0f
};
static const float c12[9] = {
    -0.9f, -0.55f, -0.26f, 0.0f, 0.0f, 0.063f, 0.32f, 0.61f, 0.96f
};
static const float c13[9] = {
    -INFINITY, -0.35f, -0.29f, -0.26f, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f
};
static const float c14[9] = {
    0.0f, 0.0f, 0.0f, 0.0f, 0.063f, 0.257f, 0.29f, 0.35f, INFINITY
};
static const float c15[9] = {
    11.250247f, 5.400119f, 1.8621099f, 1.0384843f, 0.042858083f, 1.0401007f, 1.8621099f, 5.400119f, 11.250247f
};
static const float c16[6] = {
    0.6f, 1.001f, 1.5f, 1.001f, 1.15f, 1.6f
};
static const float c17[6] = {
    0.0f, 1.0f, 2.0f, 3.0f, 4.0f, 5.0f
};

/* Unlike fminf, it keeps a NaN. */
static inline float lower(float a, float b) { return a < b || a != a ? a : b; }
static inline float higher(float a, float b) { return a > b || a != a ? a : b; }
static inline float choose(float flag, float a, float b) { return flag != 0.0f ? a : b; }

/* out = in * weights. The weights are stored in blocks of 16 and then of 4 columns. */
static void dense(float *restrict out, const float *restrict in, const float *restrict weights, int m, int k, int n)
{
    for (int row = 0; row < m; ++row, in += k) {
        const float *w = weights;
        /* Or else GCC vectorises along the input, which is three times as slow as along the outputs. */
        const volatile float *one_by_one = in;
        int left = n;
        for (; left >= 16; left -= 16, out += 16) {
            float s0 = 0.0f;
            float s1 = 0.0f;
            float s2 = 0.0f;
            float s3 = 0.0f;
            float s4 = 0.0f;
            float s5 = 0.0f;
            float s6 = 0.0f;
            float s7 = 0.0f;
            float s8 = 0.0f;
            float s9 = 0.0f;
            float s10 = 0.0f;
            float s11 = 0.0f;
            float s12 = 0.0f;
            float s13 = 0.0f;
            float s14 = 0.0f;
            float s15 = 0.0f;
            for (int i = 0; i < k; ++i, w += 16) {
                const float x = one_by_one[i];
                s0 += x * w[0];
                s1 += x * w[1];
                s2 += x * w[2];
                s3 += x * w[3];
                s4 += x * w[4];
                s5 += x * w[5];
                s6 += x * w[6];
                s7 += x * w[7];
                s8 += x * w[8];
                s9 += x * w[9];
                s10 += x * w[10];
                s11 += x * w[11];
                s12 += x * w[12];
                s13 += x * w[13];
                s14 += x * w[14];
                s15 += x * w[15];
            }
            out[0] = s0;
            out[1] = s1;
            out[2] = s2;
            out[3] = s3;
            out[4] = s4;
            out[5] = s5;
            out[6] = s6;
            out[7] = s7;
            out[8] = s8;
            out[9] = s9;
            out[10] = s10;
            out[11] = s11;
            out[12] = s12;
            out[13] = s13;
            out[14] = s14;
            out[15] = s15;
        }
        for (; left >= 4; left -= 4, out += 4) {
            float s0 = 0.0f;
            float s1 = 0.0f;
            float s2 = 0.0f;
            float s3 = 0.0f;
            for (int i = 0; i < k; ++i, w += 4) {
                const float x = one_by_one[i];
                s0 += x * w[0];
                s1 += x * w[1];
                s2 += x * w[2];
                s3 += x * w[3];
            }
            out[0] = s0;
            out[1] = s1;
            out[2] = s2;
            out[3] = s3;
        }
    }
}

void shield_reset(shield_state *state)
{
    state->value = NAN;
    state->intervened = 0;
    for (int i = 0; i < 4; ++i) state->memory[i] = 0.0f;
}

int shield_step(shield_state *state, const float *obs, const float *action, float *safe_action)
{
    float work[120], value[1], intervened[1] = {state->intervened ? 1.0f : 0.0f};
    float *const memory = state->memory;
    float *const t0 = work + 0;
    for (int i0 = 0; i0 < 2; ++i0) t0[i0] = obs[i0];
    t0[2] = (0.0f);
    float *const t1 = work + 3;
    t1[0] = (1.0f - (memory[0] == (0.0f) ? 1.0f : 0.0f));
    float *const t2 = work + 4;
    for (int i0 = 0; i0 < 2; ++i0) t2[i0] = obs[i0];
    for (int i0 = 0; i0 < 3; ++i0) t2[i0 + 2] = (choose(t1[0], memory[i0 + 1], t0[i0]));
    float *const t3 = work + 0;
    t3[0] = (INFINITY);
    for (int i0 = 0; i0 < 5; ++i0) t3[0] = (lower(t3[0], (truncf(((fabsf(t2[i0])) < (INFINITY) ? 1.0f : 0.0f)))));
    float *const t4 = work + 1;
    t4[0] = (t3[0] != 0.0f ? 1.0f : 0.0f);
    float *const t5 = work + 9;
    for (int i0 = 0; i0 < 5; ++i0) t5[i0] = (choose(t4[0], t2[i0], (0.0f)));
    float *const t6 = work + 14;
    for (int i0 = 0; i0 < 5; ++i0) t6[i0] = (t5[i0] - c0[i0]);
    float *const t7 = work + 19;
    for (int i0 = 0; i0 < 5; ++i0) t7[i0] = (lower((higher((t6[i0] * c1[i0]), (-10.0f))), (10.0f)));
    float *const t8 = work + 24;
    dense(t8, t7 + 0, c2, 1, 5, 4);
    float *const t9 = work + 19;
    for (int i0 = 0; i0 < 4; ++i0) t9[i0] = (higher((t8[i0] + c3[i0]), 0.0f));
    float *const t10 = work + 23;
    dense(t10, t9 + 0, c4, 1, 4, 4);
    float *const t11 = work + 0;
    t11[0] = (lower((higher(((0.0f) + ((tanhf((t10[0] + (-0.32462108f)))) * (1.0f))), (-1.0f))), (1.0f)));
    float *const t12 = work + 2;
    t12[0] = (INFINITY);
    t12[0] = (lower(t12[0], (truncf(((t11[0] >= (-1.0f) ? 1.0f : 0.0f) * (t11[0] <= (1.0f) ? 1.0f : 0.0f))))));
    float *const t13 = work + 3;
    t13[0] = (t4[0] * (t12[0] != 0.0f ? 1.0f : 0.0f));
    float *const t14 = work + 1;
    t14[0] = (choose(t13[0], t11[0], (0.0f)));
    float *const t15 = work + 0;
    t15[0] = (INFINITY);
    for (int i0 = 0; i0 < 5; ++i0) t15[0] = (lower(t15[0], (truncf(((fabsf(t6[i0])) <= c5[i0] ? 1.0f : 0.0f)))));
    float *const t16 = work + 2;
    t16[0] = (t15[0] != 0.0f ? 1.0f : 0.0f);
    float *const t17 = work + 0;
    t17[0] = (INFINITY);
    t17[0] = (lower(t17[0], (truncf(((action[0] >= (-1.0f) ? 1.0f : 0.0f) * (action[0] <= (1.0f) ? 1.0f : 0.0f))))));
    float *const t18 = work + 14;
    t18[0] = (((t17[0] != 0.0f ? 1.0f : 0.0f) * (t16[0] > (0.0f) ? 1.0f : 0.0f)) * t13[0]);
    float *const t19 = work + 0;
    t19[0] = (choose(t18[0], action[0], t14[0]));
    float *const t20 = work + 2;
    t20[0] = ((t19[0] - (0.0f)) / (1.0f));
    float *const t21 = work + 3;
    t21[0] = ((t14[0] - (0.0f)) / (1.0f));
    float *const t22 = work + 15;
    t22[0] = (choose((t20[0] > (0.0f) ? 1.0f : 0.0f), (-0.7f), (0.7f)));
    float *const t23 = work + 16;
    t23[0] = t21[0];
    t23[1] = t20[0];
    t23[2] = (t20[0] + (t22[0] * (1.0f)));
    float *const t24 = work + 19;
    for (int i0 = 0; i0 < 3; ++i0) for (int i1 = 0; i1 < 5; ++i1) t24[6 * i0 + i1] = (lower((higher(((t5[i1] - c0[i1]) * c1[i1]), (-10.0f))), (10.0f)));
    for (int i0 = 0; i0 < 3; ++i0) t24[6 * i0 + 5] = ((((0.0f) + (t23[i0] * (1.0f))) - (0.0f)) / (1.0f));
    float *const t25 = work + 37;
    dense(t25, t24 + 0, c6, 3, 6, 4);
    float *const t26 = work + 49;
    for (int i0 = 0; i0 < 3; ++i0) for (int i1 = 0; i1 < 4; ++i1) t26[4 * i0 + i1] = (higher((t25[4 * i0 + i1] + c7[i1]), 0.0f));
    float *const t27 = work + 37;
    dense(t27, t26 + 0, c8, 3, 4, 4);
    float *const t28 = work + 49;
    dense(t28, t24 + 0, c9, 3, 6, 4);
    float *const t29 = work + 16;
    for (int i0 = 0; i0 < 3; ++i0) for (int i1 = 0; i1 < 4; ++i1) t29[4 * i0 + i1] = (higher((t28[4 * i0 + i1] + c10[i1]), 0.0f));
    float *const t30 = work + 49;
    dense(t30, t29 + 0, c11, 3, 4, 4);
    float *const t31 = work + 16;
    for (int i0 = 0; i0 < 3; ++i0) t31[i0] = (t27[4 * i0] + (0.51086783f));
    float *const t32 = work + 19;
    for (int i0 = 0; i0 < 3; ++i0) t32[i0] = (t30[4 * i0] + (0.5092767f));
    float *const t33 = work + 22;
    for (int i0 = 0; i0 < 3; ++i0) t33[2 * i0] = t31[i0];
    for (int i0 = 0; i0 < 3; ++i0) t33[2 * i0 + 1] = t32[i0];
    float *const t34 = work + 16;
    for (int i0 = 0; i0 < 3; ++i0) t34[i0] = (0.0f);
    for (int i0 = 0; i0 < 3; ++i0) for (int i1 = 0; i1 < 2; ++i1) t34[i0] = (t34[i0] + t33[2 * i0 + i1]);
    float *const t35 = work + 19;
    for (int i0 = 0; i0 < 3; ++i0) t35[i0] = (t34[i0] / (2.0f));
    float *const t36 = work + 16;
    for (int i0 = 0; i0 < 3; ++i0) t36[i0] = (0.0f);
    for (int i0 = 0; i0 < 9; ++i0) for (int i1 = 0; i1 < 3; ++i1) t36[i1] = (t36[i1] + ((lower((higher((t35[i1] - c12[i0]), c13[i0])), c14[i0])) * c15[i0]));
    float *const t37 = work + 19;
    for (int i0 = 0; i0 < 3; ++i0) t37[i0] = (INFINITY);
    for (int i0 = 0; i0 < 3; ++i0) t37[i0] = (lower(t37[i0], (lower(t36[i0], (0.9994568f)))));
    float *const t38 = work + 16;
    t38[0] = (t37[2] - t37[1]);
    float *const t39 = work + 17;
    t39[0] = (t38[0] / t22[0]);
    float *const t40 = work + 15;
    t40[0] = ((t37[0] * (0.8f)) + (0.123914376f));
    float *const t41 = work + 16;
    t41[0] = (t39[0] * ((t20[0] * (t39[0] > 0.0f ? 1.0f : t39[0] < 0.0f ? -1.0f : 0.0f)) < (0.98f) ? 1.0f : 0.0f));
    float *const t42 = work + 17;
    t42[0] = (t21[0] - t20[0]);
    t42[1] = t41[0];
    float *const t43 = work + 3;
    t43[0] = (0.0f);
    t43[0] = (t43[0] + (t41[0] * t41[0]));
    float *const t44 = work + 22;
    t44[0] = (t37[0] - t37[1]);
    t44[1] = t43[0];
    float *const t45 = work + 3;
    t45[0] = (t40[0] - t37[1]);
    float *const t46 = work + 24;
    for (int i0 = 0; i0 < 2; ++i0) t46[i0] = (t45[0] / (higher(t44[i0], (1e-20f))));
    float *const t47 = work + 22;
    for (int i0 = 0; i0 < 2; ++i0) t47[i0] = (t42[i0] * t46[i0]);
    float *const t48 = work + 24;
    for (int i0 = 0; i0 < 2; ++i0) for (int i1 = 0; i1 < 3; ++i1) t48[3 * i0 + i1] = (t47[i0] * c16[3 * i0 + i1]);
    float *const t49 = work + 30;
    for (int i0 = 0; i0 < 6; ++i0) t49[i0] = (lower((higher((t20[0] + t48[i0]), (-1.0f))), (1.0f)));
    float *const t50 = work + 36;
    for (int i0 = 0; i0 < 6; ++i0) for (int i1 = 0; i1 < 5; ++i1) t50[6 * i0 + i1] = (lower((higher(((t5[i1] - c0[i1]) * c1[i1]), (-10.0f))), (10.0f)));
    for (int i0 = 0; i0 < 6; ++i0) t50[6 * i0 + 5] = ((((0.0f) + (t49[i0] * (1.0f))) - (0.0f)) / (1.0f));
    float *const t51 = work + 72;
    dense(t51, t50 + 0, c6, 6, 6, 4);
    float *const t52 = work + 96;
    for (int i0 = 0; i0 < 6; ++i0) for (int i1 = 0; i1 < 4; ++i1) t52[4 * i0 + i1] = (higher((t51[4 * i0 + i1] + c7[i1]), 0.0f));
    float *const t53 = work + 72;
    dense(t53, t52 + 0, c8, 6, 4, 4);
    float *const t54 = work + 96;
    dense(t54, t50 + 0, c9, 6, 6, 4);
    float *const t55 = work + 36;
    for (int i0 = 0; i0 < 6; ++i0) for (int i1 = 0; i1 < 4; ++i1) t55[4 * i0 + i1] = (higher((t54[4 * i0 + i1] + c10[i1]), 0.0f));
    float *const t56 = work + 96;
    dense(t56, t55 + 0, c11, 6, 4, 4);
    float *const t57 = work + 22;
    for (int i0 = 0; i0 < 6; ++i0) t57[i0] = (t53[4 * i0] + (0.51086783f));
    float *const t58 = work + 36;
    for (int i0 = 0; i0 < 6; ++i0) t58[i0] = (t56[4 * i0] + (0.5092767f));
    float *const t59 = work + 42;
    for (int i0 = 0; i0 < 6; ++i0) t59[2 * i0] = t57[i0];
    for (int i0 = 0; i0 < 6; ++i0) t59[2 * i0 + 1] = t58[i0];
    float *const t60 = work + 22;
    for (int i0 = 0; i0 < 6; ++i0) t60[i0] = (0.0f);
    for (int i0 = 0; i0 < 6; ++i0) for (int i1 = 0; i1 < 2; ++i1) t60[i0] = (t60[i0] + t59[2 * i0 + i1]);
    float *const t61 = work + 36;
    for (int i0 = 0; i0 < 6; ++i0) t61[i0] = (t60[i0] / (2.0f));
    float *const t62 = work + 22;
    for (int i0 = 0; i0 < 6; ++i0) t62[i0] = (0.0f);
    for (int i0 = 0; i0 < 9; ++i0) for (int i1 = 0; i1 < 6; ++i1) t62[i1] = (t62[i1] + ((lower((higher((t61[i1] - c12[i0]), c13[i0])), c14[i0])) * c15[i0]));
    float *const t63 = work + 36;
    for (int i0 = 0; i0 < 6; ++i0) t63[i0] = (INFINITY);
    for (int i0 = 0; i0 < 6; ++i0) t63[i0] = (lower(t63[i0], (lower(t62[i0], (0.9994568f)))));
    float *const t64 = work + 22;
    for (int i0 = 0; i0 < 6; ++i0) t64[i0] = (t49[i0] - t20[0]);
    float *const t65 = work + 42;
    for (int i0 = 0; i0 < 6; ++i0) t65[i0] = (0.0f);
    for (int i0 = 0; i0 < 6; ++i0) t65[i0] = (t65[i0] + (t64[i0] * t64[i0]));
    float *const t66 = work + 22;
    for (int i0 = 0; i0 < 6; ++i0) t66[i0] = (choose((((t63[i0] - t40[0]) >= (0.0f) ? 1.0f : 0.0f) * (1.0f)), t65[i0], (INFINITY)));
    float *const t67 = work + 2;
    t67[0] = (INFINITY);
    for (int i0 = 0; i0 < 6; ++i0) t67[0] = (lower(t67[0], t66[i0]));
    float *const t68 = work + 3;
    t68[0] = (INFINITY);
    for (int i0 = 0; i0 < 6; ++i0) t68[0] = (lower(t68[0], t66[i0]));
    float *const t69 = work + 9;
    t69[0] = (INFINITY);
    for (int i0 = 0; i0 < 6; ++i0) t69[0] = (lower(t69[0], (t66[i0] == t68[0] || isnan(t66[i0]) ? c17[i0] : INFINITY)));
    float *const t70 = work + 3;
    t70[0] = (NAN);
    for (int i0 = 0; i0 < 6; ++i0) t70[0] = (t69[0] == c17[i0] || t69[0] + 6.0f == c17[i0] ? t49[i0] : t70[0]);
    float *const t71 = work + 9;
    t71[0] = (((t37[1] - t40[0]) >= (0.0f) ? 1.0f : 0.0f) * (1.0f));
    float *const t72 = work + 10;
    t72[0] = (t18[0] * (1.0f - intervened[0]));
    float *const t73 = work + 11;
    t73[0] = (choose(t72[0], (choose(t71[0], t19[0], (choose((t67[0] < (INFINITY) ? 1.0f : 0.0f), (lower((higher(((0.0f) + (t70[0] * (1.0f))), (-1.0f))), (1.0f))), t14[0])))), t14[0]));
    float *const t74 = work + 0;
    t74[0] = (INFINITY);
    for (int i0 = 0; i0 < 2; ++i0) t74[0] = (lower(t74[0], (truncf(((1.0f - (t2[i0] == -INFINITY || t2[i0] == INFINITY ? 1.0f : 0.0f)) * (1.0f - (isnan(t2[i0]) ? 1.0f : 0.0f)))))));
    float *const t75 = work + 1;
    t75[0] = (t74[0] != 0.0f ? 1.0f : 0.0f);
    float *const t76 = work + 15;
    t76[0] = (1.0f);
    for (int i0 = 0; i0 < 2; ++i0) t76[i0 + 1] = (choose(t75[0], t2[i0], t2[i0 + 2]));
    t76[3] = t73[0];
    float *const t77 = work + 0;
    t77[0] = (INFINITY);
    for (int i0 = 0; i0 < 4; ++i0) t77[0] = (lower(t77[0], (truncf(((1.0f - (t76[i0] == -INFINITY || t76[i0] == INFINITY ? 1.0f : 0.0f)) * (1.0f - (isnan(t76[i0]) ? 1.0f : 0.0f)))))));
    float *const t78 = work + 1;
    t78[0] = (t77[0] != 0.0f ? 1.0f : 0.0f);
    float *const t79 = work + 0;
    t79[0] = t73[0];
    float *const t80 = work + 2;
    t80[0] = (choose(t18[0], t37[1], (NAN)));
    float *const t81 = work + 3;
    t81[0] = (1.0f - (t71[0] * t72[0]));
    float *const t82 = work + 4;
    for (int i0 = 0; i0 < 4; ++i0) t82[i0] = (choose(t78[0], t76[i0], (0.0f)));
    safe_action[0] = t79[0];
    value[0] = t80[0];
    intervened[0] = t81[0];
    for (int i0 = 0; i0 < 4; ++i0) memory[i0] = t82[i0];
    state->value = value[0];
    state->intervened = intervened[0] != 0.0f;
    return state->intervened;
}

float shield_start_value(const float *obs)
{
    float work[18], value[1];
    float *const t0 = work + 0;
    for (int i0 = 0; i0 < 2; ++i0) t0[i0] = obs[i0];
    t0[2] = (0.0f);
    float *const t1 = work + 3;
    for (int i0 = 0; i0 < 2; ++i0) t1[i0] = obs[i0];
    for (int i0 = 0; i0 < 3; ++i0) t1[i0 + 2] = (choose((0.0f), (0.0f), t0[i0]));
    float *const t2 = work + 0;
    t2[0] = (INFINITY);
    for (int i0 = 0; i0 < 5; ++i0) t2[0] = (lower(t2[0], (truncf(((fabsf(t1[i0])) < (INFINITY) ? 1.0f : 0.0f)))));
    float *const t3 = work + 1;
    t3[0] = (t2[0] != 0.0f ? 1.0f : 0.0f);
    float *const t4 = work + 8;
    for (int i0 = 0; i0 < 5; ++i0) t4[i0] = ((choose(t3[0], t1[i0], (0.0f))) - c0[i0]);
    float *const t5 = work + 0;
    t5[0] = (INFINITY);
    for (int i0 = 0; i0 < 5; ++i0) t5[0] = (lower(t5[0], (truncf(((fabsf(t4[i0])) <= c5[i0] ? 1.0f : 0.0f)))));
    float *const t6 = work + 2;
    t6[0] = (t5[0] != 0.0f ? 1.0f : 0.0f);
    float *const t7 = work + 3;
    for (int i0 = 0; i0 < 5; ++i0) t7[i0] = (lower((higher((t4[i0] * c1[i0]), (-10.0f))), (10.0f)));
    float *const t8 = work + 8;
    dense(t8, t7 + 0, c2, 1, 5, 4);
    float *const t9 = work + 12;
    for (int i0 = 0; i0 < 4; ++i0) t9[i0] = (higher((t8[i0] + c3[i0]), 0.0f));
    float *const t10 = work + 8;
    dense(t10, t9 + 0, c4, 1, 4, 4);
    float *const t11 = work + 0;
    t11[0] = (tanhf((t10[0] + (-0.32462108f))));
    float *const t12 = work + 8;
    for (int i0 = 0; i0 < 5; ++i0) t12[i0] = t7[i0];
    t12[5] = t11[0];
    float *const t13 = work + 3;
    dense(t13, t12 + 0, c6, 1, 6, 4);
    float *const t14 = work + 14;
    for (int i0 = 0; i0 < 4; ++i0) t14[i0] = (higher((t13[i0] + c7[i0]), 0.0f));
    float *const t15 = work + 3;
    dense(t15, t14 + 0, c8, 1, 4, 4);
    float *const t16 = work + 14;
    dense(t16, t12 + 0, c9, 1, 6, 4);
    float *const t17 = work + 7;
    for (int i0 = 0; i0 < 4; ++i0) t17[i0] = (higher((t16[i0] + c10[i0]), 0.0f));
    float *const t18 = work + 11;
    dense(t18, t17 + 0, c11, 1, 4, 4);
    float *const t19 = work + 0;
    t19[0] = (t15[0] + (0.51086783f));
    float *const t20 = work + 3;
    t20[0] = (t18[0] + (0.5092767f));
    float *const t21 = work + 4;
    t21[0] = t19[0];
    t21[1] = t20[0];
    float *const t22 = work + 0;
    t22[0] = (0.0f);
    for (int i0 = 0; i0 < 2; ++i0) t22[0] = (t22[0] + t21[i0]);
    float *const t23 = work + 3;
    t23[0] = (t22[0] / (2.0f));
    float *const t24 = work + 0;
    t24[0] = (0.0f);
    for (int i0 = 0; i0 < 9; ++i0) t24[0] = (t24[0] + ((lower((higher((t23[0] - c12[i0]), c13[i0])), c14[i0])) * c15[i0]));
    float *const t25 = work + 3;
    t25[0] = (INFINITY);
    t25[0] = (lower(t25[0], (lower(t24[0], (0.9994568f)))));
    float *const t32 = work + 0;
    t32[0] = (choose((t3[0] * (t6[0] > (0.0f) ? 1.0f : 0.0f)), t25[0], (NAN)));
    value[0] = t32[0];
    return value[0];
}

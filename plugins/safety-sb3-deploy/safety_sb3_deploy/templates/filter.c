/* {{ mark }} The header says what it is. */
#include "{{ prefix }}.h"

#include <math.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "Fast math removes the checks for NaN, so a broken sensor would pass as safe. Compile this file without it."
#endif

{% for name, array in constants.items() %}
static const {{ "float" if array.dtype.kind == "f" else "int32_t" }} {{ name }}[{{ array.size }}] = {
{{ array | numbers }}
};
{% endfor %}

{% if "lower(" in code %}
/* Unlike fminf, it keeps a NaN. */
static inline float lower(float a, float b) { return a < b || a != a ? a : b; }
{% endif %}
{% if "higher(" in code %}
static inline float higher(float a, float b) { return a > b || a != a ? a : b; }
{% endif %}
{% if "choose(" in code %}
static inline float choose(float flag, float a, float b) { return flag != 0.0f ? a : b; }
{% endif %}
{% if "sigmoid(" in code %}

/* exp(-x) = 2^n exp(r) with |r| <= ln(2) / 2, by Taylor's series. Unlike expf, this rounds alike on every machine. */
static inline float sigmoid(float x)
{
    union { float number; uint32_t bits; } y, whole, power;
    uint32_t size, is_large;
    y.number = -x;
    /* It holds |x| to 80 on the bits, since a branch would keep the compiler from vectorising. A NaN stays. */
    size = y.bits & 0x7FFFFFFFu;
    is_large = 0u - (uint32_t)(size - 0x42A00000u <= 0x7F800000u - 0x42A00000u);
    y.bits ^= (size ^ 0x42A00000u) & is_large;
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the lowest bits. */
    whole.number = y.number * 1.44269504f + 12582912.0f;
    power.bits = (whole.bits + 127u) << 23;
    const float n = (float)((int32_t)(whole.bits & 0x7FFFFFu) - 0x400000);
    const float r = y.number - n * 0.693359375f + n * 2.12194440e-4f;
    const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
    return 1.0f / (1.0f + power.number * (1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)))));
}
{% endif %}
{% if "dense(" in code %}

/* out = in * weights. The weights are stored in blocks of {{ blocks | join(" and then of ") }} columns. */
static void dense(float *out, const float *in, const float *weights, int m, int k, int n)
{
    for (int row = 0; row < m; ++row, in += k) {
        const float *w = weights;
        /* Or else GCC vectorises along the input, which is three times as slow as along the outputs. */
        const volatile float *one_by_one = in;
        int left = n;
{% for size in blocks %}
        for (; left >= {{ size }}; left -= {{ size }}, out += {{ size }}) {
{% for j in range(size) %}
            float s{{ j }} = 0.0f;
{% endfor %}
            for (int i = 0; i < k; ++i, w += {{ size }}) {
                const float x = one_by_one[i];
{% for j in range(size) %}
                s{{ j }} += x * w[{{ j }}];
{% endfor %}
            }
{% for j in range(size) %}
            out[{{ j }}] = s{{ j }};
{% endfor %}
        }
{% endfor %}
    }
}
{% endif %}

void {{ prefix }}_reset({{ prefix }}_state *state)
{
    state->value = NAN;
    state->intervened = state->n_blind = state->must_stop = 0;
{% for entry in first_action %}
    state->last_action[{{ loop.index0 }}] = {{ entry | literal }};
{% endfor %}
{% if n_memory %}
    for (int i = 0; i < {{ n_memory }}; ++i) state->memory[i] = 0.0f;
{% endif %}
}

int {{ prefix }}_step({{ prefix }}_state *state, const float *obs, const float *action, float *safe_action{{ declared }})
{
{% if parameters %}
    const float parameters[] = {p_{{ parameters | join(", p_") }}};
{% endif %}
    float work[{{ step.n_floats }}], value[1], intervened[1] = {state->intervened ? 1.0f : 0.0f};
    float n_blind[1] = {(float)state->n_blind}, *const last_action = state->last_action;
{% if n_memory %}
    float *const memory = state->memory;
{% endif %}
    {{ step.lines | join("\n    ") }}
    state->value = value[0];
    state->intervened = intervened[0] != 0.0f;
    state->n_blind = (int)n_blind[0];
{% if filter.emergency_action is none %}
    state->must_stop = state->n_blind > {{ PREFIX }}_HOLD_STEPS;
{% endif %}
    return state->intervened;
}

float {{ prefix }}_start_value(const float *obs{{ declared }})
{
{% if parameters %}
    const float parameters[] = {p_{{ parameters | join(", p_") }}};
{% endif %}
    float work[{{ start.n_floats }}], value[1];
    {{ start.lines | join("\n    ") }}
    return value[0];
}

int {{ prefix }}_covers(const float *obs{{ declared }}) { return {{ prefix }}_start_value(obs{{ declared | replace("float ", "") }}) >= {{ PREFIX }}_START_LEVEL; }

/* {{ mark }}
 *
 * Compares the filter with answers that Python gave. Run it on your board, built with your flags. To call it from a
 * program of your own, define {{ PREFIX }}_NO_MAIN: {{ prefix }}_self_test() returns the number of wrong cases.
 */
#include "{{ prefix }}.h"

#include <math.h>

{% for name, rows in cases.items() %}
static const float {{ name }}[{{ rows.shape[0] }}][{{ rows.shape[1] }}] = {
{% for row in rows %}
    { {{ row | list | map("literal") | join(", ") }} },
{% endfor %}
};
{% endfor %}
{% for name, limits in tolerances.items() %}
static const float {{ name }}_tolerance[] = { {{ limits | list | map("literal") | join(", ") }} };
{% endfor %}

static int differs(const float *got, const float *wanted, const float *tolerance, int n)
{
    int count = 0;
    for (int i = 0; i < n; ++i) {
        count += !(got[i] == wanted[i] || fabsf(got[i] - wanted[i]) <= tolerance[i] || (isnan(got[i]) && isnan(wanted[i])));
    }
    return count;
}

{% set given %}{% for name in parameters %}, parameters[i][{{ loop.index0 }}]{% endfor %}{% endset %}
int {{ prefix }}_self_test(void);

int {{ prefix }}_self_test(void)
{
    int n_wrong = 0;
    for (int i = 0; i < {{ cases.obs | length }}; ++i) {
        {{ prefix }}_state state;
        float got[{{ PREFIX }}_ACTION_SIZE], start = {{ prefix }}_start_value(obs[i]{{ given }});
        {{ prefix }}_reset(&state);
{% if "latched" in cases %}
        state.intervened = latched[i][0] != 0.0f;
{% endif %}
{% if n_memory %}
        for (int j = 0; j < {{ n_memory }} && memory[i][0] != 0.0f; ++j) state.memory[j] = memory[i][j];
{% endif %}
        state.n_blind = (int)n_blind[i][0];
        for (int j = 0; j < {{ PREFIX }}_ACTION_SIZE; ++j) state.last_action[j] = last_action[i][j];
        int wrong = {{ prefix }}_step(&state, obs[i], action[i], got{{ given }}) != (int)intervened[i][0];
        wrong += differs(got, safe_action[i], safe_action_tolerance, {{ PREFIX }}_ACTION_SIZE);
        wrong += differs(state.last_action, next_last_action[i], safe_action_tolerance, {{ PREFIX }}_ACTION_SIZE);
        wrong += state.n_blind != (int)next_n_blind[i][0];
        wrong += differs(&state.value, value[i], value_tolerance, 1);
        wrong += differs(&start, start_value[i], start_value_tolerance, 1);
{% if n_memory %}
        wrong += differs(state.memory, next_state[i], next_state_tolerance, {{ n_memory }});
{% endif %}
        n_wrong += wrong != 0;
    }
    return n_wrong;
}

#ifndef {{ PREFIX }}_NO_MAIN
#include <stdio.h>

int main(void)
{
    const int n_wrong = {{ prefix }}_self_test();
    printf("%s: %d of {{ cases.obs | length }} cases are wrong\n", n_wrong ? "FAILED" : "passed", n_wrong);
    return n_wrong != 0;
}
#endif

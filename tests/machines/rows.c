/* Steps the filter through rows of inputs. */
#include "rows.h"
#include "shield.h"

void play(void)
{
    struct { float begins, obs[SHIELD_OBS_SIZE], action[SHIELD_ACTION_SIZE]; } in;
    struct { float action[SHIELD_ACTION_SIZE], value, intervened, start_value, nanoseconds; } out;
    shield_state state;
    shield_reset(&state);
    while (get(&in, sizeof in)) {
        if (in.begins != 0) shield_reset(&state);
        since_last_call();
        out.intervened = (float)shield_step(&state, in.obs, in.action, out.action);
        out.nanoseconds = (float)since_last_call();
        out.value = state.value;
        out.start_value = shield_start_value(in.obs);
        put(&out, sizeof out);
    }
}

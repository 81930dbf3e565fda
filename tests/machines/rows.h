/* What a machine gives to rows.c. */
#include <stdint.h>

int get(void *data, uint32_t n_bytes);
void put(const void *data, uint32_t n_bytes);
/* Nanoseconds, which on the emulated board are instructions. */
uint32_t since_last_call(void);
void play(void);

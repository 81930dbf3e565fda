#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <time.h>

#include "rows.h"

int get(void *data, uint32_t n_bytes) { return fread(data, n_bytes, 1, stdin) == 1; }

void put(const void *data, uint32_t n_bytes) { fwrite(data, n_bytes, 1, stdout); }

uint32_t since_last_call(void)
{
    static uint32_t last;
    const uint32_t before = last;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    last = (uint32_t)now.tv_sec * 1000000000u + (uint32_t)now.tv_nsec;
    return last - before;
}

int main(void)
{
    play();
    return 0;
}

// SPDX-License-Identifier: GPL-2.0
/*
 * Print the host's TSC frequency, which an emulated guest shares. The guest's
 * own calibration fails on a busy host, leaving it with a slow clocksource.
 */
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

/* Read both clocks, retrying if something ran in between. */
static uint64_t sample(double *ms)
{
	uint64_t before, after;
	struct timespec now;

	do {
		before = __rdtsc();
		clock_gettime(CLOCK_MONOTONIC, &now);
		after = __rdtsc();
	} while (after - before > 20000);
	*ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
	return after;
}

int main(void)
{
	double start, end;
	uint64_t ticks = sample(&start);

	usleep(50000);
	ticks = sample(&end) - ticks;
	printf("%.0f\n", ticks / (end - start));
	return 0;
}

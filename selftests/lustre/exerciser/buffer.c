// SPDX-License-Identifier: GPL-2.0
/* Buffers, the pattern, and their memory descriptors. */
#include "exerciser.h"

/* No byte of the pattern has this value. */
#define ERASED	0xff
/* This many bytes after a sink must stay erased. */
#define GUARD	256

struct buffer pattern;

int buffer_alloc(struct buffer *buffer, unsigned int length)
{
	unsigned int count = DIV_ROUND_UP(length, PAGE_SIZE);

	*buffer = (struct buffer){ .pages = kcalloc(count, sizeof(struct page *), GFP_KERNEL) };
	if (!buffer->pages)
		return -ENOMEM;
	for (; buffer->count < count; buffer->count++) {
		buffer->pages[buffer->count] = alloc_page(GFP_KERNEL);
		if (!buffer->pages[buffer->count])
			goto fail;
	}
	/* The allocator hands out runs, upwards or downwards. */
	for (unsigned int i = 0; i < count / 2; i += 2)
		swap(buffer->pages[i], buffer->pages[i + count / 2]);
	buffer->bytes = vmap(buffer->pages, count, VM_MAP, PAGE_KERNEL);
	if (buffer->bytes)
		return 0;
fail:
	buffer_free(buffer);
	return -ENOMEM;
}

void buffer_free(struct buffer *buffer)
{
	if (buffer->bytes)
		vunmap(buffer->bytes);
	while (buffer->count)
		__free_page(buffer->pages[--buffer->count]);
	kfree(buffer->pages);
	*buffer = (struct buffer){};
}

int pattern_alloc(void)
{
	int rc = buffer_alloc(&pattern, PATTERN_BYTES);
	u32 state = 1;

	for (unsigned int i = 0; !rc && i < PATTERN_BYTES; i++) {
		state = state * 1664525 + 1013904223;
		pattern.bytes[i] = (state >> 16) % ERASED;
	}
	return rc;
}

int sink_alloc(struct buffer *sink, unsigned int length)
{
	return buffer_alloc(sink, length + GUARD);
}

/* Off only for counting the driver's instructions. */
static bool check = true;
module_param(check, bool, 0400);

void sink_erase(struct buffer *sink, unsigned int length)
{
	if (check)
		memset(sink->bytes, ERASED, length + GUARD);
}

/*
 * Counts the wrong bytes of a sink that was erased, and should now begin with
 * @received bytes from offset @from of the pattern.
 */
unsigned int sink_wrong(const struct buffer *sink, unsigned int length, unsigned int from,
			unsigned int received)
{
	unsigned int wrong = 0;

	if (received > length || from > PATTERN_BYTES - received)
		return length + GUARD;
	if (!check)
		return 0;
	if (!memcmp(sink->bytes, pattern.bytes + from, received) &&
	    !memchr_inv(sink->bytes + received, ERASED, length + GUARD - received))
		return 0;
	for (unsigned int i = 0; i < length + GUARD; i++)
		wrong += sink->bytes[i] != (i < received ? pattern.bytes[from + i] : ERASED);
	return wrong;
}

/* Until then, a scheduler of the driver that reports an event sleeps inside LNet. */
static unsigned long stalled_until = INITIAL_JIFFIES;

static int stall_set(const char *text, const struct kernel_param *param)
{
	unsigned int ms;
	int rc = kstrtouint(text, 10, &ms);

	if (!rc)
		WRITE_ONCE(stalled_until, jiffies + msecs_to_jiffies(ms));
	return rc;
}

module_param_call(stall_ms, stall_set, NULL, NULL, 0200);

static void stall(void)
{
	while (time_before(jiffies, READ_ONCE(stalled_until)) &&
	       !strncmp(current->comm, "kiblnd_sd", strlen("kiblnd_sd")))
		msleep(20);
}

/* LNet runs one handler at a time for each descriptor, and the unlink's is the last. */
static void on_event(struct lnet_event *event)
{
	struct descriptor *descriptor = event->md_user_ptr;

	stall();
	if (event->status) {
		descriptor->status = descriptor->status ?: event->status;
	} else if (event->type == LNET_EVENT_PUT || event->type == LNET_EVENT_ACK ||
		   event->type == LNET_EVENT_REPLY) {
		descriptor->answered = true;
		descriptor->length = event->mlength;
		descriptor->header = event->hdr_data;
	}
	if (event->status || event->unlinked)
		complete(&descriptor->ended);
	if (event->unlinked)
		complete(&descriptor->unlinked);
}

struct lnet_md describe(struct descriptor *descriptor, void *start, unsigned int length,
			int threshold, unsigned int options)
{
	/* In order, since the fields' names differ between releases. */
	struct lnet_md md = { start, length, threshold, 0, options, descriptor, on_event };

	*descriptor = (struct descriptor){};
	init_completion(&descriptor->ended);
	init_completion(&descriptor->unlinked);
	return md;
}

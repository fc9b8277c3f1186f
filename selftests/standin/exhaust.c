// SPDX-License-Identifier: GPL-2.0
/*
 * A node whose memory is all dirty: nothing is free above the kernel's
 * reserves, reclaim finds nothing, and no process is killed. An ordinary
 * allocation waits until that ends, and so may every process. It is therefore
 * ended from outside, by a request that matches nothing, and told of in the log.
 */
#include <linux/delay.h>
#include <linux/mm.h>
#include <linux/oom.h>

#include "standin.h"

/* Taken from the reserves too, so that what traffic frees does not end it. */
#define OVERDRAFT (SZ_16M / PAGE_SIZE)

static unsigned long limit;

static int spare_processes(struct notifier_block *block, unsigned long unused, void *freed)
{
	*(unsigned long *)freed += 1;
	msleep(100);
	return NOTIFY_OK;
}

static struct notifier_block oom_notifier = { .notifier_call = spare_processes };

static void take(struct list_head *pages, gfp_t gfp, unsigned long most)
{
	struct page *page;

	while (most-- && (page = alloc_page(gfp | __GFP_NOWARN))) {
		list_add(&page->lru, pages);
		cond_resched();
	}
}

static void exhaust(struct work_struct *work)
{
	s64 dropped = standin_counted(COUNT_DROPPED);
	struct page *page, *next;
	unsigned long deadline;
	LIST_HEAD(pages);

	register_oom_notifier(&oom_notifier);
	take(&pages, GFP_KERNEL | __GFP_RETRY_MAYFAIL, ULONG_MAX);
	take(&pages, GFP_NOWAIT | __GFP_MEMALLOC, OVERDRAFT);
	pr_info("standin: memory has run out\n");

	deadline = jiffies + limit;
	while (standin_counted(COUNT_DROPPED) == dropped && time_before(jiffies, deadline)) {
		take(&pages, GFP_NOWAIT, ULONG_MAX);
		msleep(20);
	}

	pr_info("standin: memory is back\n");
	list_for_each_entry_safe(page, next, &pages, lru) {
		__free_page(page);
		cond_resched();
	}
	unregister_oom_notifier(&oom_notifier);
}

static DECLARE_DELAYED_WORK(exhaust_work, exhaust);

int standin_cmd_exhaust(struct standin_cmd *cmd)
{
	limit = msecs_to_jiffies(standin_arg_int(cmd, "ms", 0));
	if (standin_args_bad(cmd))
		return -EINVAL;
	/* The caller needs memory to read the answer. */
	return queue_delayed_work(standin_wq, &exhaust_work, HZ / 2) ? 0 : -EBUSY;
}

void standin_exhaust_exit(void)
{
	cancel_delayed_work_sync(&exhaust_work);
}

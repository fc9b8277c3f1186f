/* SPDX-License-Identifier: GPL-2.0 */
/* debugfs files whose contents come from Rust. */
#ifndef O2IB_DEBUGFS_H
#define O2IB_DEBUGFS_H

#include <linux/types.h>

struct dentry;
struct seq_file;

struct dentry *o2ib_debugfs_create_dir(const char *name);
void o2ib_debugfs_create_file(struct dentry *dir, const char *name, bool writable, void *data);
void o2ib_debugfs_remove(struct dentry *dir);
int o2ib_seq_write(struct seq_file *m, const void *text, size_t len);

/* Provided by Rust. @data is what the file was created with. */
void o2ib_os_show(struct seq_file *m, void *data);
int o2ib_os_store(void *data, const char *text, size_t len);

#endif /* O2IB_DEBUGFS_H */

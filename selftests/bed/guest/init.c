// SPDX-License-Identifier: GPL-2.0
/*
 * A guest's first process: mount the host's build root under a writable
 * overlay, then run what the host asks for. channel.py is the other end.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_JOBS 128
#define NINEP "trans=virtio,version=9p2000.L,msize=512000"

struct header {
	uint32_t kind, id, len;
};

struct job {
	uint32_t id;
	pid_t pid;
	int fd[3];
	char *input;
	size_t input_len;
	int input_ended;
};

static struct job jobs[MAX_JOBS];
static char buffer[32768];
static int port;

static void mount_on(const char *dir, const char *type, const char *source,
		     unsigned long flags, const char *options)
{
	mkdir(dir, 0755);
	/* A modular virtio driver may still be probing. */
	for (int tries = 0; mount(source, dir, type, flags, options); tries++) {
		if (tries == 100)
			err(1, "mount %s", dir);
		usleep(50000);
	}
}

static void load_modules(void)
{
	glob_t found;

	if (glob("/*.ko", 0, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		int fd = open(found.gl_pathv[i], O_RDONLY);

		if (syscall(SYS_finit_module, fd, "", 0))
			warn("%s", found.gl_pathv[i]);
		close(fd);
	}
	globfree(&found);
}

static void enter_root(void)
{
	mount_on("/host", "9p", "root", MS_RDONLY, NINEP ",cache=loose");
	mount_on("/rw", "tmpfs", "tmpfs", 0, "mode=755");
	mkdir("/rw/upper", 0755);
	mkdir("/rw/work", 0755);
	mount_on("/new", "overlay", "overlay", 0,
		 "lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work");
	if (chdir("/new") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot("."))
		err(1, "switching root");
	mount_on("/proc", "proc", "proc", 0, NULL);
	mount_on("/sys", "sysfs", "sysfs", 0, NULL);
	mount_on("/dev", "devtmpfs", "dev", 0, NULL);
	mount_on("/dev/pts", "devpts", "devpts", 0, NULL);
	mount_on("/dev/shm", "tmpfs", "tmpfs", 0, NULL);
	mount_on("/run", "tmpfs", "tmpfs", 0, "mode=755");
	mount_on("/sys/kernel/debug", "debugfs", "debugfs", 0, NULL);
	mount_on("/sys/kernel/tracing", "tracefs", "tracefs", 0, NULL);
	mount_on("/share", "9p", "share", 0, NINEP);
	if (symlink("/proc/self/fd", "/dev/fd") ||
	    symlink("fd/0", "/dev/stdin") || symlink("fd/1", "/dev/stdout") ||
	    symlink("fd/2", "/dev/stderr"))
		err(1, "links in /dev");
}

static void open_port(void)
{
	glob_t found;

	while (glob("/dev/vport*p1", 0, NULL, &found))
		usleep(10000);
	port = open(found.gl_pathv[0], O_RDWR | O_CLOEXEC);
	if (port < 0)
		err(1, "%s", found.gl_pathv[0]);
	globfree(&found);
}

static int write_all(int fd, const void *data, size_t len)
{
	while (len) {
		ssize_t done = write(fd, data, len);

		if (done < 0)
			return -1;
		data += done;
		len -= done;
	}
	return 0;
}

static void receive(void *data, size_t len)
{
	while (len) {
		ssize_t done = read(port, data, len);

		if (done <= 0)
			err(1, "reading from the host");
		data += done;
		len -= done;
	}
}

static void reply(char kind, uint32_t id, const void *data, size_t len)
{
	static char frame[sizeof(struct header) + sizeof(buffer)];
	struct header header = { kind, id, len };

	memcpy(frame, &header, sizeof(header));
	memcpy(frame + sizeof(header), data, len);
	if (write_all(port, frame, sizeof(header) + len))
		err(1, "writing to the host");
}

/* Files are read and written without an exec, which is slow when emulated. */
static int child(char kind, char *arg, size_t len)
{
	size_t path_len = strlen(arg) + 1;
	ssize_t got;
	int fd;

	if (kind == 'x') {
		execl("/bin/bash", "bash", "-c", arg, NULL);
		return errno;
	}
	fd = open(arg, kind == 'r' ? O_RDONLY : O_WRONLY | O_CREAT | O_TRUNC, 0644);
	if (fd < 0)
		return errno;
	if (kind == 'w')
		return write_all(fd, arg + path_len, len - path_len) ? errno : 0;
	while ((got = read(fd, buffer, sizeof(buffer))) > 0)
		write_all(1, buffer, got);
	return got ? errno : 0;
}

static void start(const struct header *header, char *arg)
{
	struct job *job = jobs;
	int pipes[3][2];
	sigset_t none;

	while (job->pid)
		if (++job == jobs + MAX_JOBS)
			errx(1, "too many commands at once");
	for (int i = 0; i < 3; i++)
		if (pipe2(pipes[i], O_CLOEXEC))
			err(1, "pipe");
	*job = (struct job){ .id = header->id, .pid = fork() };
	if (job->pid < 0)
		err(1, "fork");
	if (!job->pid) {
		setsid();
		sigemptyset(&none);
		sigprocmask(SIG_SETMASK, &none, NULL);
		for (int i = 0; i < 3; i++)
			dup2(pipes[i][i > 0], i);
		close_range(3, ~0U, 0);
		_exit(child(header->kind, arg, header->len));
	}
	for (int i = 0; i < 3; i++) {
		close(pipes[i][i > 0]);
		job->fd[i] = pipes[i][i == 0];
		fcntl(job->fd[i], F_SETFL, O_NONBLOCK);
	}
}

static void shut(struct job *job, int stream)
{
	close(job->fd[stream]);
	job->fd[stream] = -1;
}

static void feed(struct job *job)
{
	ssize_t done = write(job->fd[0], job->input, job->input_len);

	if (done < 0)
		done = errno == EAGAIN ? 0 : job->input_len;
	job->input_len -= done;
	memmove(job->input, job->input + done, job->input_len);
	if (!job->input_len && job->input_ended)
		shut(job, 0);
}

static int forward(struct job *job, int stream)
{
	ssize_t got = read(job->fd[stream], buffer, sizeof(buffer));

	if (got > 0)
		reply('0' + stream, job->id, buffer, got);
	else if (!got)
		shut(job, stream);
	return got > 0;
}

static void control(struct job *job, const struct header *header, char *arg)
{
	if (header->kind == 'k') {
		if (kill(-job->pid, arg[0]))
			kill(job->pid, arg[0]);
		return;
	}
	job->input = realloc(job->input, job->input_len + header->len + 1);
	if (!job->input)
		err(1, "realloc");
	memcpy(job->input + job->input_len, arg, header->len);
	job->input_len += header->len;
	job->input_ended |= !header->len;
	feed(job);
}

static void serve(void)
{
	struct header header;
	char *arg;

	receive(&header, sizeof(header));
	arg = calloc(header.len + 1, 1);
	if (!arg)
		err(1, "calloc");
	receive(arg, header.len);
	if (header.kind != 'k' && header.kind != '0')
		start(&header, arg);
	else
		for (struct job *job = jobs; job < jobs + MAX_JOBS; job++)
			if (job->pid && job->id == header.id)
				control(job, &header, arg);
	free(arg);
}

static void finish(struct job *job, int status)
{
	int32_t code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);

	for (int i = 0; i < 3; i++) {
		while (i && forward(job, i))
			;
		shut(job, i);
	}
	reply('q', job->id, &code, sizeof(code));
	free(job->input);
	job->pid = 0;
}

static void reap(int signals)
{
	struct signalfd_siginfo info;
	int status;
	pid_t pid;

	if (read(signals, &info, sizeof(info)) < 0)
		err(1, "signalfd");
	while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
		for (struct job *job = jobs; job < jobs + MAX_JOBS; job++)
			if (job->pid == pid)
				finish(job, status);
}

int main(void)
{
	static struct pollfd fds[2 + 3 * MAX_JOBS];
	sigset_t blocked;

	load_modules();
	enter_root();
	open_port();
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGCHLD);
	sigaddset(&blocked, SIGPIPE);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	fds[0] = (struct pollfd){ port, POLLIN };
	fds[1] = (struct pollfd){ signalfd(-1, &blocked, SFD_CLOEXEC), POLLIN };
	reply('h', 0, "", 0);

	for (;;) {
		int used = MAX_JOBS;

		while (used && !jobs[used - 1].pid)
			used--;
		for (int i = 0; i < 3 * used; i++) {
			struct job *job = &jobs[i / 3];
			int wanted = job->pid && (i % 3 || job->input_len);

			fds[2 + i].fd = wanted ? job->fd[i % 3] : -1;
			fds[2 + i].events = i % 3 ? POLLIN : POLLOUT;
		}
		if (poll(fds, 2 + 3 * used, -1) < 0)
			continue;
		for (int i = 0; i < 3 * used; i++) {
			if (!fds[2 + i].revents)
				continue;
			if (i % 3)
				forward(&jobs[i / 3], i % 3);
			else
				feed(&jobs[i / 3]);
		}
		if (fds[1].revents)
			reap(fds[1].fd);
		if (fds[0].revents)
			serve();
	}
}

// Makes files named *.safetensors behave as on other systems. SHIM_MODE is one of:
//   short    reads are interrupted, and return a few bytes at a time
//   remote   a FUSE mount with latency; each read and each map adds a line to SHIM_LOG
//   limited  no direct reads and no maps
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int applies(int descriptor, const char* mode) {
  const char* chosen = getenv("SHIM_MODE");
  if (descriptor < 0 || !chosen || strcmp(chosen, mode) != 0) return 0;
  char link[64], path[4096] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".safetensors");
}

static void request(const char* kind) {
  FILE* log = fopen(getenv("SHIM_LOG"), "a");
  fprintf(log, "%s\n", kind);
  fclose(log);
  usleep(2000);
}

ssize_t preadv(int descriptor, const struct iovec* parts, int count, off_t offset) {
  static __thread unsigned calls;
  const int direct = fcntl(descriptor, F_GETFL) & O_DIRECT;
  if (applies(descriptor, "remote")) request("read");
  if (applies(descriptor, "limited") && direct) return errno = EINVAL, -1;
  if (!applies(descriptor, "short")) return REAL(preadv)(descriptor, parts, count, offset);
  if (++calls % 3 == 0) return errno = EINTR, -1;
  const size_t most = direct ? 8192 : 5003;
  const struct iovec few = {parts->iov_base, parts->iov_len < most ? parts->iov_len : most};
  return REAL(preadv)(descriptor, &few, 1, offset);
}

ssize_t pread(int descriptor, void* target, size_t size, off_t offset) {
  return preadv(descriptor, &(struct iovec){target, size}, 1, offset);
}

ssize_t pread64(int descriptor, void* target, size_t size, off64_t offset) {
  return pread(descriptor, target, size, offset);
}

void* mmap(void* address, size_t size, int protection, int flags, int descriptor, off_t offset) {
  if (applies(descriptor, "remote")) request("map");
  if (applies(descriptor, "limited")) return errno = ENODEV, MAP_FAILED;
  return REAL(mmap)(address, size, protection, flags, descriptor, offset);
}

int fstatfs(int descriptor, struct statfs* status) {
  const int result = REAL(fstatfs)(descriptor, status);
  if (applies(descriptor, "remote")) status->f_type = 0x65735546;
  return result;
}

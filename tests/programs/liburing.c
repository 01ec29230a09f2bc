/* With an argument, it discards pages through a ring. Without one, it only links liburing. */
#include <liburing.h>
#include <sys/mman.h>

#include "check.h"

int main(int argc, char **argv)
{
    enum { LENGTH = 1 << 16 };
    struct io_uring ring;
    struct io_uring_cqe *done;
    char *buffer = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    (void)argv;
    for (int round = 0; round < 50; round++) {
        use(buffer, LENGTH);
        if (argc == 1 || io_uring_queue_init(1, &ring, 0)) {
            madvise(buffer, LENGTH, MADV_DONTNEED);
            continue;
        }
        io_uring_prep_madvise(io_uring_get_sqe(&ring), buffer, LENGTH, MADV_DONTNEED);
        if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &done) || done->res)
            return 1;
        io_uring_queue_exit(&ring);
    }
    finish();
}

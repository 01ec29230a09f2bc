/* What the sender and the receiver share: a reliable connection, set up over a TCP socket.
 * This is ordinary verbs code, and registers no memory.
 */
#ifndef CONNECTION_H
#define CONNECTION_H

#include <infiniband/verbs.h>
#include <pindown.h>
#include <stdio.h>
#include <stdlib.h>

/* Each side allocates BUFFERS buffers in turn, and uses each for MESSAGES messages. */
enum { LENGTH = 256 << 10, BUFFERS = 2, MESSAGES = 3 };

/* Ends the program unless `holds` is true. */
#define CHECK(holds)                                                             \
    do {                                                                         \
        if (!(holds)) {                                                          \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #holds);  \
            exit(1);                                                             \
        }                                                                        \
    } while (0)

/* Ends the program with pindown's explanation if one of its calls fails. */
#define TRY(call)                                                                \
    do {                                                                         \
        if ((call) != 0) {                                                       \
            fprintf(stderr, "%s: %s\n", #call, pindown_last_error());            \
            exit(1);                                                             \
        }                                                                        \
    } while (0)

enum side { RECEIVER, SENDER };

struct connection {
    struct ibv_pd *pd;
    struct ibv_qp *qp;
    int socket;
};

/* Connects to the other side. The arguments are DEVICE GID_INDEX RECEIVER_IPV4 TCP_PORT. */
struct connection connection_open(enum side side, int argc, char **argv);

/* Sends a number to the other side over the socket. */
void tell(struct connection *peer, uint64_t number);

/* Waits for the other side's next number. */
uint64_t hear(struct connection *peer);

/* Posts an RDMA write of LENGTH bytes, and waits for its completion. */
void rdma_write(struct connection *peer, const void *from, uint32_t lkey, uint64_t to, uint32_t rkey);

/* Destroys the queue pair and the protection domain, which must have no memory region left. */
void connection_close(struct connection *peer);

/* The byte at `index` in the message with this number. It is never 0. */
static inline unsigned char pattern(int number, size_t index)
{
    return (unsigned char)((index + (size_t)number) % 251 + 1);
}

#endif

/* Offers buffers to the sender, and checks every byte that it writes into them. */
#include "connection.h"

#include <inttypes.h>

static void receive(struct connection *peer, pindown *cache, unsigned char *buffer, int number)
{
    /* Where ibv_reg_mr would be. The rkey works until the lease is released. */
    pindown_lease lease;
    TRY(pindown_pin(cache, buffer, LENGTH, PINDOWN_REMOTE_WRITE, &lease));
    printf("message %d: buffer %p, rkey 0x%" PRIx64 "\n", number, (void *)buffer, lease.keys.rkey);
    tell(peer, (uintptr_t)buffer);
    tell(peer, lease.keys.rkey);
    hear(peer); /* The sender's write has completed. */
    /* Where ibv_dereg_mr would be. The memory region stays in the cache. */
    pindown_unpin(cache, &lease);

    for (size_t index = 0; index < LENGTH; index++) {
        if (buffer[index] != pattern(number, index)) {
            fprintf(stderr, "message %d did not arrive\n", number);
            exit(1);
        }
    }
}

int main(int argc, char **argv)
{
    struct connection peer = connection_open(RECEIVER, argc, argv);
    pindown *cache;
    TRY(pindown_open_verbs(NULL, peer.pd, &cache));

    for (int round = 0; round < BUFFERS; round++) {
        unsigned char *buffer = calloc(LENGTH, 1);
        CHECK(buffer);
        for (int message = 1; message <= MESSAGES; message++)
            receive(&peer, cache, buffer, round * MESSAGES + message);
        free(buffer); /* pindown notices this by itself. */
    }

    pindown_statistics seen;
    TRY(pindown_get_statistics(cache, 0, &seen, sizeof seen));
    printf("every byte arrived: %" PRIu64 " hits, %" PRIu64 " misses\n", seen.hits, seen.misses);
    /* The cache goes first, since its memory regions are in the protection domain. */
    TRY(pindown_close(cache));
    connection_close(&peer);
    return 0;
}

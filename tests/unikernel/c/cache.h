/* What cache.rs gives a kernel, and what it needs from one. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { void *words[4]; } cache_lease;

/* Call it once, before any other. */
bool cache_start(void);
bool cache_pin(const void *address, size_t length, uint32_t access, cache_lease *lease, uint32_t *key);
void cache_unpin(cache_lease *lease);
/* Call it wherever pages are unmapped or moved. Keep their frames until cache_reclaim says true. */
void cache_invalidate(const void *address, size_t length);
bool cache_reclaim(const void *address, size_t length);

/* The kernel defines these. The first gives a key, or 0 if the card is full. */
uint32_t card_register(uintptr_t start, size_t length, uint32_t access);
void card_deregister(uint32_t key);
_Noreturn void kernel_panic(void);

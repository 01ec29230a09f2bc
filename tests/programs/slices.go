// Go's collector gives the pages of dead slices back with calls of its own.
package main

// #include "check.h"
import "C"

import (
	"runtime/debug"
	"unsafe"
)

func main() {
	for round := 0; round < 50; round++ {
		slice := make([]byte, 1<<20)
		C.use(unsafe.Pointer(&slice[0]), C.size_t(len(slice)))
		debug.FreeOSMemory()
	}
	C.finish()
}

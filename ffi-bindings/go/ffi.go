// Package commitllm checks that an LLM provider ran the model, prompt and sampler that it claims.
//
// Most programs need only a [Transport]. [Verifier] has the single steps of an audit, and [Provider] the engine's side.
// All the protocol is in libcommitllm, which pkg-config must find. Every type may be used from many goroutines.
package commitllm

/*
#cgo pkg-config: commitllm-static
#include <stdlib.h>
#include <commitllm.h>
*/
import "C"

import (
	"errors"
	"io"
	"runtime"
	"runtime/cgo"
	"strings"
	"sync"
	"unsafe"
)

// The kinds of error, for [errors.Is]. A provider that is caught gives a [Verdict], and no error.
var (
	ErrArgument    = errors.New("commitllm: wrong argument")
	ErrInvalid     = errors.New("commitllm: invalid input")
	ErrUnsupported = errors.New("commitllm: unsupported")
	ErrBusy        = errors.New("commitllm: the trace ring is full")
	ErrNotFound    = errors.New("commitllm: not found")
	ErrFailed      = errors.New("commitllm: failed")
	ErrClosed      = errors.New("commitllm: closed")
)

// status is a cl_status.
type status = uint32

type failure struct {
	kind    error
	message string
}

func (f failure) Error() string { return "commitllm: " + f.message }
func (f failure) Unwrap() error { return f.kind }

// arguments keeps what a call lends to C in place until the call returns.
type arguments struct {
	runtime.Pinner
	err error
}

func (a *arguments) bytes(data []byte) *C.uint8_t {
	if len(data) == 0 {
		return nil
	}
	a.Pin(&data[0])
	return (*C.uint8_t)(&data[0])
}

func (a *arguments) text(text string) *C.char {
	if strings.ContainsRune(text, 0) {
		a.err, text = failure{ErrArgument, "a string has a NUL in it"}, ""
	}
	return (*C.char)(unsafe.Pointer(a.bytes(append([]byte(text), 0))))
}

func (a *arguments) optional(text string) *C.char {
	if text == "" {
		return nil
	}
	return a.text(text)
}

// call stays on one thread, since that is where the library keeps the message of an error.
func call(function func(*arguments) status) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var lent arguments
	defer lent.Unpin()
	code := function(&lent)
	if lent.err != nil || code == C.CL_OK {
		return lent.err
	}
	kinds := []error{nil, ErrArgument, ErrInvalid, ErrUnsupported, ErrBusy, ErrNotFound, ErrFailed}
	return failure{kinds[min(int(code), len(kinds)-1)], C.GoString(C.cl_last_error())}
}

func view(owned C.cl_bytes) []byte {
	return append([]byte(nil), unsafe.Slice((*byte)(owned.data), owned.size)...)
}

func take(owned *C.cl_bytes) []byte {
	defer C.cl_bytes_free(owned)
	return view(*owned)
}

// handle owns something of the library's. Closing it waits for the calls that use it.
type handle[T any] struct {
	lock     sync.RWMutex
	pointer  T
	free     func(T)
	cleanup  runtime.Cleanup
	isClosed bool
}

func own[T any](pointer T, free func(T)) *handle[T] {
	owner := &handle[T]{pointer: pointer, free: free}
	owner.cleanup = runtime.AddCleanup(owner, free, pointer)
	return owner
}

func (h *handle[T]) under(lock sync.Locker, function func(*arguments, T) status) error {
	lock.Lock()
	defer lock.Unlock()
	if h.isClosed {
		return ErrClosed
	}
	return call(func(a *arguments) status { return function(a, h.pointer) })
}

func (h *handle[T]) shared(function func(*arguments, T) status) error {
	return h.under(h.lock.RLocker(), function)
}

func (h *handle[T]) exclusive(function func(*arguments, T) status) error {
	return h.under(&h.lock, function)
}

// end hands the pointer to a function that frees it, unless that has been done.
func (h *handle[T]) end(free func(T)) error {
	h.lock.Lock()
	defer h.lock.Unlock()
	if !h.isClosed {
		h.cleanup.Stop()
		free(h.pointer)
		h.isClosed = true
	}
	return nil
}

func (h *handle[T]) close() error { return h.end(h.free) }

//export commitllmRead
func commitllmRead(source unsafe.Pointer, buffer *C.uint8_t, size C.size_t) C.ptrdiff_t {
	reader := (*(*cgo.Handle)(source)).Value().(io.Reader)
	count, err := io.ReadAtLeast(reader, unsafe.Slice((*byte)(buffer), size), min(1, int(size)))
	if count == 0 && err != nil && err != io.EOF {
		return -1
	}
	return C.ptrdiff_t(count)
}

package record

import "sync"

// Buffer holds an answer on its way to being sealed.
type Buffer struct{ Bytes []byte }

var buffers = sync.Pool{New: func() any { return new(Buffer) }}

// Scratch returns a buffer whose bytes must not be used after Free.
func Scratch() *Buffer { return buffers.Get().(*Buffer) }

// Free gives the buffer back.
func (b *Buffer) Free() { buffers.Put(b) }

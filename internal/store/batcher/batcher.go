// Package batcher lets concurrent operations share round trips to a server.
//
// Its invariants:
//   - Do returns as soon as its context ends, unless the caller is sending for itself.
//   - An operation that Do reports as unsent has not been sent, and never will be.
//   - Senders start on demand and end when nothing is queued, so nothing needs closing.
package batcher

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/store"
)

const (
	// Redis serves nobody else while it runs a batch, so a batch stays small.
	maxBatchOps, maxBatchBytes   = 128, 256 << 10
	maxSenders, maxBytesInFlight = 16, 4 << 20
	// Up to maxInline callers gain less from sharing than it costs to hand over to a sender.
	maxInline = 4
	// A round trip that has taken stallTime, and twice the fastest, no longer keeps another from starting.
	stallTime = 20 * time.Millisecond
)

var errTooLate = errors.New("the operation waited too long behind others to finish in time")

// pace says how many round trips to have under way, and how large each may be.
// Near a server, two that take half of the callers each keep Go and the server busy
// at the same time. Far from it, more are needed so that a caller does not sit
// out another's round trip. Very far away, the batch that has to open a connection
// times out, so only many callers are worth more than a few.
func pace(callers int, fastestTrip time.Duration) (senders, batchOps int) {
	if senders = max(2, int(fastestTrip/(75*time.Microsecond))); fastestTrip > 100*time.Millisecond {
		senders = max(4, callers/maxBatchOps)
	}
	return min(maxSenders, senders), min(maxBatchOps, max(32, callers/2))
}

// tooLate reports whether an operation would probably time out if it were sent
// now, and so leave a write in doubt that costs more to clean up. One that has
// half of its time left always goes, so a slow trip cannot stop all later ones.
func tooLate(waited, left, lastTrip time.Duration) bool {
	return left < min(waited, 2*lastTrip+stallTime)
}

// overtime is longer for a distant server, whose connections take long to replace.
func overtime(fastestTrip time.Duration) time.Duration {
	return min(5*time.Second, max(500*time.Millisecond, 12*fastestTrip))
}

// Op is an operation on its way. It may be used again unless its context has ended.
type Op[Work any] struct {
	// Work is the store's request, and where it puts the result.
	Work Work
	// Bytes is roughly what the operation sends and gets back.
	Bytes int
	// Context and Deadline are set by Do.
	Context  context.Context
	Deadline time.Time

	start time.Time
	state atomic.Int32
}

// An operation leaves the state queued once: by its sender's hand or by its caller's.
const (
	queued int32 = iota
	sent
	dropped
)

// Batch is operations that travel together.
type Batch[Work any] struct {
	// Deadline is when the last of the callers gives up.
	Deadline time.Time
	// Inline is set if Send runs on the goroutine of its only caller. It must then
	// return by Deadline.
	Inline bool
	// Overtime is how long after Deadline the round trip should be given up, which closes
	// its connection. In a backlog every batch reaches a connection just before its
	// deadline, so without overtime a client would do nothing but reconnect.
	Overtime time.Duration

	ops      []*Op[Work]
	bytes    int
	lastTrip time.Duration
	done     chan struct{}
}

// Take returns the operations that are worth sending, and Send must set the result
// of each. It is called once, as late as possible: a caller who leaves before then
// knows that nothing was written.
func (b *Batch[Work]) Take() []*Op[Work] {
	now := time.Now()
	return slices.DeleteFunc(b.ops, func(op *Op[Work]) bool {
		return tooLate(now.Sub(op.start), op.Deadline.Sub(now), b.lastTrip) || !op.state.CompareAndSwap(queued, sent)
	})
}

// Batcher queues the operations for one server.
type Batcher[Work any] struct {
	// Send makes a round trip, and reports whether its time was that of a good one.
	Send func(*Batch[Work]) (answered bool)
	// Inline reports whether one of a few callers may send for itself, given the time
	// of a round trip. That saves two goroutine switches, which cost as much as the
	// trip to a nearby server.
	Inline func(op *Op[Work], trip time.Duration) bool
	// MaxSenders, unless zero, replaces the bound on the round trips under way.
	MaxSenders int
	// OneOfSeveral says that other servers' callers keep Go busy during a round trip,
	// so that a batch which is not full does better to wait for it.
	OneOfSeveral bool

	mu                     sync.Mutex     // guards the fields below
	queue                  []*Batch[Work] // the last may still grow
	senders, stalled       int
	callers, bytesInFlight int
	lastOps                int // the size of the latest batch
	fastestTrip, lastTrip  time.Duration
}

// Do returns no error once Send has set op's result. After an error op must not be
// touched, and wasSent says whether it may have reached the server.
func (b *Batcher[Work]) Do(ctx context.Context, op *Op[Work]) (wasSent bool, err error) {
	op.Context, op.start = ctx, time.Now()
	op.state.Store(queued)
	if op.Deadline, _ = ctx.Deadline(); op.Deadline.IsZero() {
		op.Deadline = op.start.Add(store.Patience)
	}
	if done := b.submit(op); done != nil {
		select {
		case <-done:
		case <-ctx.Done():
			return !op.state.CompareAndSwap(queued, dropped), ctx.Err()
		}
	}
	if op.state.Load() != sent {
		return false, errTooLate
	}
	return true, nil
}

// submit returns a channel that closes when op's batch is over, or nil if it is already.
func (b *Batcher[Work]) submit(op *Op[Work]) <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.callers++; b.callers <= maxInline && b.lastOps <= maxInline/2 && b.Inline(op, b.fastestTrip) {
		b.roundTrip(&Batch[Work]{Deadline: op.Deadline, Inline: true, ops: []*Op[Work]{op}, bytes: op.Bytes})
		return nil
	}
	if len(b.queue) == 0 || b.isFull(b.queue[len(b.queue)-1]) {
		_, limit := pace(b.callers, b.fastestTrip)
		b.queue = append(b.queue, &Batch[Work]{ops: make([]*Op[Work], 0, min(max(b.callers, b.lastOps), limit)), done: make(chan struct{})})
	}
	batch := b.queue[len(b.queue)-1]
	batch.ops, batch.bytes = append(batch.ops, op), batch.bytes+op.Bytes
	if op.Deadline.After(batch.Deadline) {
		batch.Deadline = op.Deadline
	}
	b.startSender()
	return batch.done
}

// drain sends batches for as long as it is wanted.
func (b *Batcher[Work]) drain() {
	for {
		runtime.Gosched() // callers that are ready to run join this batch
		b.mu.Lock()
		if b.senders--; !b.wantsSender() {
			b.mu.Unlock()
			return
		}
		b.senders++
		batch, stall := b.queue[0], time.AfterFunc(min(time.Second, max(stallTime, 2*b.fastestTrip)), b.noteStall)
		b.queue = slices.Delete(b.queue, 0, 1)
		if b.roundTrip(batch); !stall.Stop() {
			b.stalled--
		}
		b.mu.Unlock()
		close(batch.done)
	}
}

func (b *Batcher[Work]) noteStall() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stalled++
	b.startSender()
}

// The methods below are called with mu held.

func (b *Batcher[Work]) isFull(batch *Batch[Work]) bool {
	_, limit := pace(b.callers, b.fastestTrip)
	return len(batch.ops) >= limit || batch.bytes >= maxBatchBytes
}

func (b *Batcher[Work]) wantsSender() bool {
	if len(b.queue) == 0 {
		return false
	}
	callers := b.callers
	if b.queue[0].bytes >= maxBatchBytes {
		callers = maxSenders * maxBatchOps // large values fill a batch as many callers do
	}
	limit, _ := pace(callers, b.fastestTrip)
	if b.OneOfSeveral && len(b.queue) == 1 && !b.isFull(b.queue[0]) {
		limit--
	}
	return b.senders < min(cmp.Or(b.MaxSenders, maxSenders), limit+max(0, b.stalled)) && b.bytesInFlight < maxBytesInFlight
}

func (b *Batcher[Work]) startSender() {
	if b.wantsSender() {
		b.senders++
		go b.drain()
	}
}

// roundTrip lets go of mu while the batch is sent, and times it if the server answered.
func (b *Batcher[Work]) roundTrip(batch *Batch[Work]) {
	batch.lastTrip, b.lastOps, b.bytesInFlight = b.lastTrip, len(batch.ops), b.bytesInFlight+batch.bytes
	batch.Overtime = overtime(b.fastestTrip)
	start, answered := time.Now(), false
	b.mu.Unlock()
	defer func() { // even if a hook on the store's client panics
		took := time.Since(start)
		b.mu.Lock()
		b.callers, b.bytesInFlight = b.callers-len(batch.ops), b.bytesInFlight-batch.bytes
		if answered {
			// The estimate drops at once and rises slowly, so that load does not read as distance.
			b.fastestTrip, b.lastTrip = min(took, cmp.Or(b.fastestTrip, took)+(took-b.fastestTrip)/1024), took
		}
	}()
	if start.Before(batch.Deadline) { // or else all its callers have left
		answered = b.Send(batch)
	}
}

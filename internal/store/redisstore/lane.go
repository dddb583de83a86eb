package redisstore

import (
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
	// A batch is one script, during which Redis serves nobody else.
	maxBatchOps   = 128
	maxBatchBytes = 256 << 10
	maxQueue      = 1 << 16

	// Near a server, two senders keep both sides busy with large batches. Far
	// from it, more are needed so that a call does not sit out another's round
	// trip: about one for each senderSpacing of distance.
	minSenders    = 2
	maxSenders    = 16
	senderSpacing = 75 * time.Microsecond
	// stallTime without a round trip starting means that the senders are
	// stuck, perhaps only on their own connections.
	stallTime = 20 * time.Millisecond
	// lingerTime saves a new goroutine for each call of a lone caller.
	lingerTime = 50 * time.Millisecond
)

var errQueueFull = errors.New("too many operations are waiting")

// request is a swap, or a read when value is nil.
type request struct {
	key        string
	old, value []byte
	millis     int64
}

type result struct {
	entry   store.Entry
	swapped bool
	err     error
	inDoubt bool // the failed write may be applied
	resend  bool // another try may succeed at once
}

// operation is a request on its way. Its caller may leave at any time, so
// senders, not callers, block on the network.
type operation struct {
	request
	result
	deadline time.Time
	// taken is set by whoever comes first: a sender, or a caller who leaves.
	taken atomic.Bool
	done  chan struct{}
}

var operations = sync.Pool{New: func() any { return &operation{done: make(chan struct{}, 1)} }}

// lane batches the operations for one node. Its senders start on demand and
// end when idle, so a store needs no closing.
type lane struct {
	node *node
	wake chan struct{} // reaches an idle sender

	mu        sync.Mutex
	queue     []*operation
	senders   int           // not counting idle ones
	gathering bool          // a sender is about to take the queue
	crowded   bool          // the last batch had company
	lastSend  time.Time     // when a round trip last began
	distance  time.Duration // the shortest recent round trip
}

func newLane(n *node) *lane {
	return &lane{node: n, wake: make(chan struct{})}
}

func (l *lane) do(ctx context.Context, req request) result {
	if err := ctx.Err(); err != nil {
		return result{err: err}
	}
	op := operations.Get().(*operation)
	op.request = req
	op.deadline, _ = ctx.Deadline()
	if !l.submit(op) {
		return result{err: errQueueFull}
	}
	select {
	case <-op.done:
		r := op.result
		op.request, op.result = request{}, result{}
		op.taken.Store(false)
		operations.Put(op)
		return r
	case <-ctx.Done():
		sent := op.taken.Swap(true)
		if sent {
			l.node.suspect()
		}
		return result{err: ctx.Err(), inDoubt: sent}
	}
}

func (l *lane) submit(op *operation) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) > 0 && l.queue[0].taken.Load() {
		// Callers leave in about the order they came.
		l.queue[0], l.queue = nil, l.queue[1:]
	}
	if len(l.queue) >= maxQueue {
		return false
	}
	l.queue = append(l.queue, op)
	l.recruit()
	return true
}

// recruit finds a sender for the queue, if another is called for.
func (l *lane) recruit() {
	if l.gathering || l.senders >= maxSenders {
		return
	}
	if l.senders >= max(minSenders, int(l.distance/senderSpacing)) && time.Since(l.lastSend) < stallTime {
		return
	}
	l.senders++
	l.gathering, l.lastSend = true, time.Now()
	select {
	case l.wake <- struct{}{}:
	default:
		go l.runSender()
	}
}

func (l *lane) runSender() {
	idle := time.NewTimer(lingerTime)
	defer idle.Stop()
	var b batch
	for {
		l.drain(&b)
		idle.Reset(lingerTime)
		select {
		case <-l.wake:
		case <-idle.C:
			return
		}
	}
}

// drain sends batches until the queue is empty.
func (l *lane) drain(b *batch) {
	for {
		var unreachable error
		if !l.node.trusted.Load() {
			// Operations stay in the queue meanwhile, so those that time out
			// are known to be unsent.
			l.stopGathering()
			unreachable = l.node.probe()
		}
		if !l.take(b) {
			return
		}
		if unreachable != nil {
			b.fail(unreachable)
			continue
		}
		start := time.Now()
		l.node.send(b)
		if !l.finish(b, time.Since(start)) {
			return
		}
	}
}

func (l *lane) stopGathering() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.gathering = false
}

// take fills b from the queue. If there is nothing to send it retires the sender.
func (l *lane) take(b *batch) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.crowded {
		// Callers that are ready to run get to join this batch.
		l.mu.Unlock()
		runtime.Gosched()
		l.mu.Lock()
	}
	l.gathering = false
	n := 0
	for size := 0; n < len(l.queue) && len(b.ops) < maxBatchOps && size < maxBatchBytes; n++ {
		if op := l.queue[n]; !op.taken.Swap(true) {
			b.ops = append(b.ops, op)
			size += len(op.value)
		}
	}
	l.queue = slices.Delete(l.queue, 0, n)
	if len(b.ops) == 0 {
		l.senders--
		return false
	}
	l.crowded = len(b.ops) > 1 || l.senders > 1
	l.lastSend = time.Now()
	if len(l.queue) > 0 {
		l.recruit()
	}
	return true
}

// finish hands out b's results and reports whether the sender should go on.
func (l *lane) finish(b *batch, roundTrip time.Duration) bool {
	l.mu.Lock()
	// The estimate drops at once and rises slowly, so load does not read as distance.
	if l.distance == 0 {
		l.distance = roundTrip
	}
	l.distance = min(roundTrip, l.distance+l.distance/256+1)
	again := !l.gathering && (len(l.queue) > 0 || l.crowded)
	if again {
		l.gathering = true
	} else {
		l.senders--
	}
	l.mu.Unlock()
	b.deliver()
	return again
}

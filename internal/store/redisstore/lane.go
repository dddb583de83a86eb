package redisstore

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"
)

const (
	// A batch is one script, during which Redis serves nobody else.
	maxBatchOps   = 128
	maxBatchBytes = 256 << 10
	// minShare is the least batch worth splitting off for a round trip of its own.
	minShare   = 16
	smallCrowd = 8
	maxYields  = 3
	maxQueue   = 1 << 16

	// Near a server, a few senders keep both sides busy with large batches. Far
	// from it, more are needed so that a call does not sit out another's round
	// trip: about one for each senderSpacing of distance.
	minSenders    = 3
	maxSenders    = 16
	senderSpacing = 75 * time.Microsecond
	// stallTime without a round trip starting means that the senders are
	// stuck, perhaps only on their own connections.
	stallTime = 20 * time.Millisecond
	// lingerTime saves starting a goroutine for each batch.
	lingerTime = 50 * time.Millisecond
)

var errQueueFull = errors.New("too many operations are waiting")

// lane batches the operations for one node. Its senders start on demand and
// end when idle, so a store needs no closing.
type lane struct {
	node  *node
	wake  chan struct{} // reaches an idle sender
	spare sync.Pool     // of *operation

	mu        sync.Mutex
	queue     []*operation
	inFlight  int           // operations
	trips     int           // round trips under way
	crowd     int           // the most operations recently under way at once
	senders   int           // not counting idle ones
	starting  bool          // a sender has been called but has not come yet
	gathering bool          // a sender is letting the queue fill
	lastSend  time.Time     // when a round trip last began
	distance  time.Duration // the shortest recent round trip
}

func newLane(n *node) *lane {
	l := &lane{node: n, wake: make(chan struct{})}
	l.spare.New = func() any { return &operation{done: make(chan struct{}, 1)} }
	return l
}

func (l *lane) do(ctx context.Context, req request) result {
	if err := ctx.Err(); err != nil {
		return result{err: err}
	}
	op := l.spare.Get().(*operation)
	op.request = req
	op.deadline, _ = ctx.Deadline()

	sent, err := l.submit(ctx, op)
	if err != nil {
		return result{err: err}
	}
	if sent {
		return l.recycle(op)
	}
	select {
	case <-op.done:
		return l.recycle(op)
	case <-ctx.Done():
		sent := op.taken.Swap(true)
		if sent && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			l.node.suspect()
		}
		return result{err: ctx.Err(), inDoubt: sent}
	}
}

// submit queues op, or with little company sends it at once. That saves two
// goroutine switches, which cost as much as the round trip to a nearby server.
func (l *lane) submit(ctx context.Context, op *operation) (sent bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Callers give up in about the order they came.
	for len(l.queue) > 0 && l.queue[0].taken.Load() {
		l.queue[0], l.queue = nil, l.queue[1:]
	}
	if len(l.queue) >= maxQueue {
		return false, errQueueFull
	}
	l.crowd = max(l.crowd, len(l.queue)+l.inFlight+1)
	defer l.recruit()
	if l.crowd > minSenders || l.senders >= minSenders || op.deadline.IsZero() || !l.node.heedsDeadlines() {
		l.queue = append(l.queue, op)
		return false, nil
	}
	l.senders++
	defer func() { l.senders-- }()
	l.roundTrip(1, func() { l.node.send(ctx, batch{op}) })
	return true, nil
}

func (l *lane) recycle(op *operation) result {
	r := op.result
	op.request, op.result = request{}, result{}
	op.taken.Store(false)
	l.spare.Put(op)
	return r
}

func (l *lane) runSender() {
	idle := time.NewTimer(lingerTime)
	defer idle.Stop()
	var buffer batch
	for {
		l.mu.Lock()
		l.starting = false
		buffer = l.drain(buffer)
		l.senders--
		l.mu.Unlock()
		idle.Reset(lingerTime)
		select {
		case <-l.wake:
		case <-idle.C:
			return
		}
	}
}

// The methods below are called with mu held. They let go of it only in unlocked.

func (l *lane) unlocked(wait func()) {
	l.mu.Unlock()
	defer l.mu.Lock()
	wait()
}

// share is the size of a batch that leaves as many callers running in Go as
// it has waiting on Redis, so that neither side idles.
func (l *lane) share() int {
	if l.node.cluster != nil {
		return maxBatchOps // the other nodes' callers keep Go busy
	}
	return min(max(minShare, (l.crowd+1)/2), maxBatchOps)
}

// enough reports whether the queue should wait for one of so many senders.
func (l *lane) enough(senders int) bool {
	wanted := minSenders
	if l.crowd > smallCrowd && len(l.queue) < l.share() {
		wanted = 1 // a small batch out of a large crowd is wasteful
	}
	return senders >= max(wanted, int(l.distance/senderSpacing)) && time.Since(l.lastSend) < stallTime
}

// recruit finds a sender for the queue, if another is called for.
func (l *lane) recruit() {
	if len(l.queue) == 0 || l.starting || l.senders >= maxSenders || l.gathering && len(l.queue) < l.share() {
		return
	}
	if l.enough(l.senders) {
		return
	}
	l.senders++
	l.starting, l.lastSend = true, time.Now()
	select {
	case l.wake <- struct{}{}:
	default:
		go l.runSender()
	}
}

// drain sends batches until the queue is empty or another sender has it.
func (l *lane) drain(b batch) batch {
	for {
		if len(l.queue) > 0 && !l.node.trusted.Load() {
			l.probe()
		}
		if l.crowd > 1 && len(l.queue) < l.share() {
			if l.gathering || l.enough(l.trips) {
				return b
			}
			l.gather()
		}
		if len(l.queue) > 0 && !l.node.trusted.Load() {
			continue
		}
		if b = l.take(b[:0]); len(b) == 0 {
			return b
		}
		l.recruit()
		l.roundTrip(len(b), func() {
			ctx, cancel := b.context()
			defer cancel()
			l.node.send(ctx, b)
		})
		l.unlocked(b.deliver)
	}
}

// gather lets callers that are ready to run join the next batch.
func (l *lane) gather() {
	l.gathering = true
	for range maxYields {
		before := len(l.queue)
		if l.unlocked(runtime.Gosched); len(l.queue) == before || len(l.queue) >= l.share() {
			break
		}
	}
	l.gathering = false
}

// probe leaves operations in the queue, so that those which fail or time out
// meanwhile are known to be unsent.
func (l *lane) probe() {
	ctx, cancel := batch(l.queue).context()
	defer cancel()
	var err error
	l.unlocked(func() { err = l.node.probe(ctx) })
	if err != nil && !l.node.trusted.Load() {
		unsent := batch(l.queue)
		l.queue = nil
		unsent.fail(result{err: err})
		unsent.deliver()
	}
}

// take moves a share of the operations from the queue to b.
func (l *lane) take(b batch) batch {
	n, limit := 0, l.share()
	for size := 0; n < len(l.queue) && len(b) < limit && size < maxBatchBytes; n++ {
		if op := l.queue[n]; !op.taken.Swap(true) {
			b = append(b, op)
			size += len(op.value)
		}
	}
	l.queue = slices.Delete(l.queue, 0, n)
	return b
}

func (l *lane) roundTrip(ops int, send func()) {
	start := time.Now()
	l.lastSend = start
	l.inFlight += ops
	l.trips++
	defer func() { l.inFlight, l.trips = l.inFlight-ops, l.trips-1 }()
	l.unlocked(send)
	l.crowd -= (l.crowd + 30) / 32 // down to one
	// The estimate drops at once and rises slowly, so load does not read as distance.
	if took := time.Since(start); l.distance == 0 {
		l.distance = took
	} else {
		l.distance = min(took, l.distance+l.distance/256+1)
	}
}

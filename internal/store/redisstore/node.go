package redisstore

import (
	"bytes"
	"context"
	"errors"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/store/batcher"
)

// node talks to one primary, or to whatever stands in front of it.
type node struct {
	store  *Store
	client *redis.Client
	copies sync.Map // of client, by their timeout
	// Large operations have a batcher of their own, so that the rest do not wait behind them.
	small, large                    batcher.Batcher[attempt]
	inlineDeadlines, batchDeadlines store.Deadlines
	replicas                        replicas
	sharding                        sharding

	// healthy is false at first and after a network failure. Nothing is sent
	// then until an inspection succeeds, so an outage leaves few writes in doubt.
	healthy                atomic.Bool
	answersInfo, hasScript atomic.Bool
	holdsBulky             atomic.Bool   // a bulky value has been written or read
	newestSet              atomic.Uint32 // the last command that the server has
	inspected              atomic.Int64  // when, in Unix seconds
	recheck                interval      // between round trips that also look for changes in the server
}

func newNode(s *Store, client *redis.Client) *node {
	n := &node{store: s, client: client, replicas: replicas{store: s, sets: map[string]*replicaSet{}}}
	n.small.Send, n.small.Inline, n.large.Send, n.large.Inline = n.send, n.canSendInline, n.send, n.canSendInline
	n.small.OneOfSeveral = s.cluster != nil
	if s.ReplicaAcks != nil {
		n.replicas.wanted.Store(int64(*s.ReplicaAcks))
	}
	return n
}

// do sends op once. If ctx has ended, op must not be touched again.
func (n *node) do(ctx context.Context, op *operation) *result {
	a, b := &op.Work, &n.small
	if a.old == nil && a.waits && n.replicas.missing.Load() && !n.replicas.trial.due() {
		return n.holdBack(ctx, op)
	}
	if a.result = (result{}); op.Bytes > store.LargeValue {
		b = &n.large
	}
	if len(a.value) > store.BulkyValue {
		n.holdsBulky.Store(true)
	}
	if sent, err := b.Do(ctx, op); err != nil {
		if sent && errors.Is(err, context.DeadlineExceeded) {
			n.suspect()
		}
		return &result{err: n.blamePool(err), inDoubt: sent}
	}
	if len(a.entry.Value) > store.BulkyValue {
		n.holdsBulky.Store(true)
	}
	return &a.result
}

// holdBack makes a read of an add while replicas are missing, which still answers a
// duplicate. Each add that fails its WAIT must be cleaned up, and a flood of those
// would use up the guard's room for that.
func (n *node) holdBack(ctx context.Context, add *operation) *result {
	read := &operation{Bytes: add.Bytes}
	read.Work.request = add.Work.request
	read.Work.value, read.Work.waits, read.Work.via = nil, false, script
	r := n.do(ctx, read)
	if r.inDoubt = bytes.Equal(r.entry.Value, add.Work.value); r.inDoubt || r.err == nil && r.entry.Value == nil {
		r.err = errors.New("new calls are held back, because a replica has left or too few are acknowledging writes")
	}
	return r
}

// suspect notes a network failure.
func (n *node) suspect() {
	n.healthy.Store(false)
	n.store.reloadLayout()
}

// askForPrimary has the client find out whether a missing replica was promoted.
// Sentinel announces that only when the other replicas have synced, which can take
// minutes, but tells at once if asked. A failover client asks each time that it dials.
func (n *node) askForPrimary() {
	n.store.reloadLayout()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	options := n.client.Options()
	if conn, err := options.Dialer(ctx, options.Network, options.Addr); err == nil {
		_ = conn.Close()
	}
}

// within returns a copy of the client that waits no longer than limit for each
// read and write, since go-redis ignores a context's deadline there. The copy
// shares the client's connections and hooks. The client's own timeout still
// applies, once the server has had ackWait to hear from its replicas.
func (n *node) within(limit, ackWait time.Duration) *redis.Client {
	timeout := roundDown(max(limit, time.Millisecond))
	if own := n.client.Options().ReadTimeout; own > 0 {
		timeout = min(timeout, own+2*roundDown(ackWait))
	}
	client, ok := n.copies.Load(timeout)
	if !ok {
		client, _ = n.copies.LoadOrStore(timeout, n.client.WithTimeout(timeout))
	}
	return client.(*redis.Client)
}

// roundDown returns a power of two, so that few timeouts are in use.
func roundDown(d time.Duration) time.Duration { return 1 << bits.Len64(uint64(d)) >> 1 }

// canSendInline rules out what may well be slow: a distant server, WAIT, or a write that fills the socket.
func (n *node) canSendInline(op *operation, trip time.Duration) bool {
	return trip < time.Millisecond/2 && n.healthy.Load() && op.Bytes < 16<<10 && time.Until(op.Deadline) > time.Second/2 &&
		(!op.Work.waits || n.replicas.wanted.Load() == 0)
}

// send answers each operation in b whose caller still waits.
func (n *node) send(b *batcher.Batch[attempt]) (answered bool) {
	now := time.Now()
	if b.Inline {
		// Nothing can interrupt the caller's own goroutine. At worst it waits six times:
		// for a connection, for four replies as that opens, and for its own. Each wait gets at most
		// a seventh of the time, the first up to two, and an operation that runs out of it is resent.
		ops, limit := b.Take(), roundDown(b.Deadline.Sub(now)/7)
		return len(ops) > 0 && n.exchange(n.inlineDeadlines.Bound(ops[0].Context, now, limit, limit), limit, ops, 0, b.Deadline)
	}
	// The round trip may outlast the callers a little, so that a connection that is
	// slow to open is there for the next.
	limit := max(0, b.Deadline.Sub(now)) + max(time.Second, b.Overtime)
	ctx := n.batchDeadlines.Bound(context.Background(), now, limit, limit/8)
	var err error
	wasHealthy := n.healthy.Load()
	if !wasHealthy {
		err = n.awaitHealth(limit)
	} else if (!n.answersInfo.Load() || command(n.newestSet.Load()) == script) && now.Unix()-n.inspected.Load() >= 60 {
		// A proxy's passing error may have been taken for a refusal of INFO or SET.
		err = n.inspect(ctx, n.within(2*limit, 0))
	}
	ops := slices.DeleteFunc(b.Take(), func(op *operation) bool {
		op.Work.err = err
		return err != nil && (op.Work.old == nil || !errors.Is(err, errMayEvict)) // calls under way may still finish
	})
	return len(ops) > 0 && n.exchange(ctx, 2*limit, ops, n.replicas.wanted.Load(), b.Deadline) && wasHealthy
}

// interval paces something that is done now and then.
type interval struct{ next atomic.Pointer[time.Time] }

// due is true for one caller every quarter of a second.
func (i *interval) due() bool {
	next := i.next.Load()
	return (next == nil || time.Until(*next) <= 0) && i.next.CompareAndSwap(next, new(time.Now().Add(time.Second/4)))
}

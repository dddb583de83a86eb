package lease

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/internal/store"
)

// sender says whose operation it is. All count in the pacer's backlog, but only a new call's waits.
type sender uint8

const (
	newCall     sender = iota
	leaseHolder        // has few operations under way, and failing one wastes the call's earlier ones
	retrier            // of pending writes, which bounds itself
)

// operation is one use of the store, and the context that the store gets for it.
// That has the caller's values, for tracing, but not its cancellation: a write cut
// short would be left in doubt.
type operation struct {
	store.Bounded
	hints store.Hints
	turn
}

func (op *operation) Value(key any) any {
	if key == (store.HintsKey{}) {
		return &op.hints
	}
	return op.Bounded.Value(key)
}

// paced is the store as one sender uses it. Each operation takes at most one store timeout.
type paced struct {
	manager *Manager
	caller  context.Context
	by      sender
	hints   store.Hints
}

func (p *paced) get(now time.Time, name string) (_ store.Entry, err error) {
	op := p.begin(now)
	if op == nil {
		return store.Entry{}, errOverloaded
	}
	defer p.manager.pacer.end(&op.turn, &err) // even if the store panics
	return p.manager.store.Get(op, name)
}

func (p *paced) swap(now time.Time, name string, old, value []byte, ttl time.Duration) (_ store.Entry, _ bool, err error) {
	op := p.begin(now)
	if op == nil {
		return store.Entry{}, false, errOverloaded
	}
	defer p.manager.pacer.end(&op.turn, &err)
	return p.manager.store.Swap(op, name, old, value, ttl)
}

// begin returns nil if the pacer has no room for the operation.
func (p *paced) begin(now time.Time) *operation {
	m := p.manager
	op := &operation{m.deadlines.Bound(p.caller, now, m.timeout, m.timeout/50), p.hints, turn{by: p.by}}
	sendWithin, admitted := m.pacer.begin(&op.turn, now)
	if !admitted {
		return nil
	}
	if op.hints.Warn = m.warn; p.by == newCall {
		op.hints.SendBy = now.Add(sendWithin)
	}
	return op
}

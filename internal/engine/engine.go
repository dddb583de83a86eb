// Package engine is the state machine behind keys, tokens and locks: claim,
// wait, renew, finish. It knows neither gRPC nor any one store.
package engine

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/store"
)

const (
	// closeHandlerWait fits inside the 30 seconds that orchestrators allow.
	closeHandlerWait = 20 * time.Second
	// closeWriteTimeouts is how many store timeouts Close gives pending writes.
	closeWriteTimeouts = 5
	closePoll          = 2 * time.Millisecond
)

// ErrClosed is the cause of a refusal after Close.
var ErrClosed = errors.New("the guard is closed")

// Incident is something that happened to a claim outside its call's answer.
type Incident struct {
	Kind   IncidentKind
	Method string
	Name   string
	Err    error
}

// IncidentKind is the label of an Incident.
type IncidentKind string

// The kinds of Incident.
const (
	RenewalFailed IncidentKind = "renewal_failed"
	LeaseLost     IncidentKind = "lease_lost"
	WriteDelayed  IncidentKind = "write_delayed"
	WriteLanded   IncidentKind = "write_landed"
	WriteDropped  IncidentKind = "write_dropped"
)

// Engine runs the state machine on one store.
type Engine struct {
	store   store.Store
	timeout time.Duration
	report  func(Incident)

	rooms    rooms
	nursery  nursery
	deadline atomic.Pointer[sharedDeadline]
	failedAt atomic.Pointer[time.Time] // when the store last failed a call

	closed  atomic.Bool
	stopped context.Context // ends when Close gives up on pending writes
	stop    context.CancelFunc
	active  atomic.Int64 // calls between Begin and End
	pending atomic.Int64 // writes that outlive their calls
}

// New returns an engine that gives each store operation timeout.
func New(s store.Store, timeout time.Duration, report func(Incident)) *Engine {
	e := &Engine{store: s, timeout: timeout, report: report}
	e.stopped, e.stop = context.WithCancel(context.Background())
	return e
}

// Pending is the number of writes being made in the background.
func (e *Engine) Pending() int { return int(e.pending.Load()) }

// recovering reports whether other servers may still be retrying their writes.
func (e *Engine) recovering() bool {
	failed := e.failedAt.Load()
	return failed != nil && time.Since(*failed) < 2*e.timeout+recoveryTime
}

// Close refuses new claims, then waits a bounded time for running calls and
// pending writes. The error says what it left behind.
func (e *Engine) Close() error {
	e.closed.Store(true)
	calls := drain(&e.active, closeHandlerWait)
	writes := drain(&e.pending, closeWriteTimeouts*e.timeout)
	e.stop()
	if calls+writes > 0 {
		return fmt.Errorf("closed with %d calls running and %d records unwritten; their keys may read as abandoned", calls, writes)
	}
	return nil
}

func drain(count *atomic.Int64, limit time.Duration) int64 {
	for end := time.Now().Add(limit); count.Load() > 0 && time.Now().Before(end); {
		time.Sleep(closePoll)
	}
	return count.Load()
}

// sharedDeadline is one timer for all the operations that start within a
// hundredth of the timeout.
type sharedDeadline struct {
	ctx        context.Context
	cancel     context.CancelFunc // unused: the context ends by itself
	shareUntil time.Time
}

// storeContext bounds an operation that starts now. No caller can cancel it:
// a write cut short would leave its outcome in doubt.
func (e *Engine) storeContext(now time.Time) context.Context {
	d := e.deadline.Load()
	if d == nil || now.After(d.shareUntil) {
		d = &sharedDeadline{shareUntil: now.Add(e.timeout / 100)}
		d.ctx, d.cancel = context.WithDeadline(context.Background(), d.shareUntil.Add(e.timeout))
		e.deadline.Store(d)
	}
	return d.ctx
}

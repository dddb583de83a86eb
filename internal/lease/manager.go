// Package lease gives one call at a time the right to run under a name, which
// is a key or a lock. It knows neither gRPC nor any one store.
//
// A call gets a [Holder] from the [Manager] and acquires a [Lease] through it.
// The lease is a claim record in the store. It is renewed until the call
// settles it, by replacing the claim with an outcome or by releasing it.
//
// The invariants:
//
//   - Acquiring returns a lease or an error, never neither.
//   - Every write is a compare-and-swap of the whole record, and the bytes of
//     a claim or a release are never used twice. So writes may race, be sent twice or arrive late.
//   - A claim is stored for its lease plus its retention. After a crash it reads
//     as abandoned, never as new.
//   - Within a process, one call at a time asks the store about a name; see waitQueue.
//   - A settling write that fails is retried in the background; see pendingWrite.
//   - Every operation on the guard's store goes through the pacer.
package lease

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

// ErrClosed is the cause of a refusal after Drain.
var ErrClosed = errors.New("the guard is closed")

// Manager holds what all the calls on one store share.
type Manager struct {
	store     store.Store
	pacer     pacer
	timeout   time.Duration // of each store operation
	reporter  *event.Reporter
	warn      func(error) // for store.Hints
	deadlines store.Deadlines
	queues    waitQueues
	timers    deferredTimers
	retries   retryQueue
	releases  lastReleases

	holders  atomic.Int64              // calls under way
	pending  atomic.Int64              // writes that outlive their calls: pendingWrite and FinishLater
	failedAt atomic.Pointer[time.Time] // when the store last failed a call
	closed   atomic.Bool
	stopped  context.Context // ends when Stop gives up on pending writes
	stop     context.CancelFunc
}

// NewManager returns a manager that gives each store operation timeout.
func NewManager(s store.Store, timeout time.Duration, reporter *event.Reporter) *Manager {
	m := &Manager{store: s, pacer: pacer{timeout: timeout, capacity: capacity{limit: firstLimit}}, timeout: timeout, reporter: reporter}
	m.warn = func(cause error) { reporter.Logger.Warn("idempotency: the store needs attention", "error", cause) }
	m.queues.byName = map[string]*waitQueue{}
	m.stopped, m.stop = context.WithCancel(context.Background())
	return m
}

// Pending is the number of writes being made in the background.
func (m *Manager) Pending() int { return int(m.pending.Load()) }

// Issue stores an unspent token under name.
func (m *Manager) Issue(ctx context.Context, name string, lifetime time.Duration) error {
	if m.closed.Load() {
		return ErrClosed
	} else if ctx.Err() != nil {
		return ctx.Err()
	}
	token := record.Record{State: record.Issued, Owner: record.NewOwner()}
	_, swapped, err := (&paced{manager: m, caller: ctx}).swap(time.Now(), name, nil, token.Encode(), lifetime)
	if err == nil && !swapped {
		return errContended
	}
	return err
}

// Drain refuses new calls, and waits for running ones until ctx ends.
func (m *Manager) Drain(ctx context.Context) {
	m.closed.Store(true)
	m.AwaitCalls(ctx)
}

// AwaitCalls waits until no call is running or giving back a lock, or ctx ends.
func (m *Manager) AwaitCalls(ctx context.Context) { awaitZero(ctx, &m.holders) }

// Stop follows Drain. It waits for pending writes until ctx ends, and gives up
// the rest. The error says what was left behind.
func (m *Manager) Stop(ctx context.Context) error {
	awaitZero(ctx, &m.pending)
	defer m.stop()
	if calls, writes := m.holders.Load(), m.pending.Load(); calls+writes > 0 {
		return fmt.Errorf("closed with %d calls running and %d records unwritten; their keys may read as abandoned", calls, writes)
	}
	return nil
}

// awaitZero polls, so that calls need no lock to be counted.
func awaitZero(ctx context.Context, count *atomic.Int64) {
	for count.Load() > 0 && Sleep(ctx, 2*time.Millisecond) {
	}
}

// Sleep waits for d, and reports false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

var incidentMessages = map[string]string{
	event.RenewalFailed:  "a lease could not be renewed",
	event.LeaseLost:      "a lease was lost",
	event.ClaimForgotten: "the store forgets what it has acknowledged, so calls may run twice; check its persistence, eviction and failovers",
	event.WriteDelayed:   "a record could not be written, and will be retried",
	event.WriteDropped:   "a record was never written, and may read as abandoned",
}

// report tells of something that happened to l outside its call's answer.
func (m *Manager) report(l *Lease, outcome string, cause error) {
	ctx, method := context.Background(), l.holder.terms.Method
	if cause != nil {
		m.reporter.Log(ctx, slog.LevelError, incidentMessages[outcome], method, l.request.Name, cause, l.holder.terms.Labels...)
	}
	m.reporter.Report(ctx, event.Event{Method: method, Outcome: outcome, Record: l.request.Name, Background: true, PendingWrites: m.Pending()})
}

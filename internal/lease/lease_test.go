package lease

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/store/memory"
)

const term = 10 * time.Second

var (
	key     = Request{Name: "key", Fingerprint: record.Fingerprint{1}, Retention: time.Hour}
	success = (&record.Record{State: record.Succeeded, Fingerprint: key.Fingerprint}).Encode()
)

// fixture is a manager on a store whose writes can be made to fail.
type fixture struct {
	*testing.T
	*memory.Store
	manager   *Manager
	down      atomic.Bool
	lost      atomic.Int64
	forgotten atomic.Int64
}

func inBubble(t *testing.T, test func(*fixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t, Store: memory.New()}
		f.manager = NewManager(f, time.Second, &event.Reporter{Logger: slog.New(slog.DiscardHandler), Observers: []func(context.Context, event.Event){f.observe}})
		test(f)
	})
}

func (f *fixture) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	if f.down.Load() {
		return store.Entry{}, false, errors.New("connection reset")
	}
	return f.Store.Swap(ctx, name, old, value, ttl)
}

func (f *fixture) observe(_ context.Context, e event.Event) {
	if e.Outcome == event.ClaimForgotten && e.Background {
		f.forgotten.Add(1)
	}
}

func (f *fixture) holder() *Holder {
	h := new(Holder)
	f.wantError(f.manager.Open(f.Context(), h, Terms{Lease: term, WaitUntil: time.Now(), Owner: f}), nil)
	return h
}

func (f *fixture) LeaseLost()  { f.lost.Add(1) }
func (f *fixture) CallerLeft() {}

func (f *fixture) acquire() *Lease {
	l, err := f.holder().Acquire(&key)
	f.wantError(err, nil)
	return l
}

func (f *fixture) wantError(got, want error) {
	f.Helper()
	if !errors.Is(got, want) {
		f.Fatalf("got the error %v, want %v", got, want)
	}
}

func (f *fixture) wantStatus(name string, want record.Status) {
	f.Helper()
	if entry, _ := f.Get(f.Context(), name); record.Read(entry).Status != want {
		f.Fatalf("%s is %s, want %s", name, record.Read(entry).Status, want)
	}
}

func TestLeaseIsRenewedUntilItIsSettled(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.acquire()
		time.Sleep(10 * term)
		f.wantStatus(key.Name, record.StatusRunning)
		l.Finish(success)
		time.Sleep(10 * term)
		f.wantStatus(key.Name, record.StatusSucceeded)
	})
}

func TestLapsedKeyCanStillFinishButALapsedLockIsLost(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.acquire()
		lock, err := l.holder.Lock("lock", func() {})
		f.wantError(err, nil)
		f.down.Store(true)
		time.Sleep(2 * term)
		f.wantStatus(key.Name, record.StatusAbandoned)
		if _, held := lock.Fence(); held || f.lost.Load() != 1 {
			f.Errorf("held = %t after %d losses, want only the lock lost", held, f.lost.Load())
		}
		f.down.Store(false)
		l.Finish(success)
		f.wantStatus(key.Name, record.StatusSucceeded)
	})
}

func TestHolderReleasesItsLocksAndIsWaitedFor(t *testing.T) {
	inBubble(t, func(f *fixture) {
		h, start := f.holder(), time.Now()
		for _, name := range []string{"a", "b"} {
			_, err := h.Lock(name, func() {})
			f.wantError(err, nil)
		}
		time.AfterFunc(time.Minute, h.Close)
		if f.manager.Drain(f.Context()); time.Since(start) < time.Minute {
			f.Error("Drain did not wait")
		}
		f.wantStatus("a", record.StatusReleased)
		f.wantStatus("b", record.StatusReleased)
		err := f.manager.Open(f.Context(), new(Holder), Terms{})
		f.wantError(err, ErrClosed)
	})
}

func TestNextCallCompletesAPendingWriteFirst(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.acquire()
		f.down.Store(true)
		l.Release()
		f.down.Store(false)
		f.wantStatus(key.Name, record.StatusRunning)
		f.acquire().Finish(success)
		time.Sleep(time.Second)
		f.wantStatus(key.Name, record.StatusSucceeded)
		if f.manager.Pending() != 0 || len(f.manager.queues.byName) != 0 {
			f.Errorf("%d writes and %d queues are left", f.manager.Pending(), len(f.manager.queues.byName))
		}
	})
}

func TestOnlyAnAcknowledgedClaimThatVanishesEarlyIsReportedForgotten(t *testing.T) {
	stored := func(f *fixture) []byte {
		entry, _ := f.Get(f.Context(), key.Name)
		return entry.Value
	}
	rollBack := func(f *fixture, value []byte) {
		_, _, err := f.Store.Swap(f.Context(), key.Name, stored(f), value, key.Retention+term)
		f.wantError(err, nil)
	}
	for name, test := range map[string]struct {
		run  func(*fixture)
		want int64
	}{
		"missing at the outcome": {func(f *fixture) {
			l := f.acquire()
			f.Advance(2 * key.Retention)
			l.Finish(success)
			f.wantStatus(key.Name, record.StatusSucceeded)
		}, 1},
		"missing at a renewal, long after the claim": {func(f *fixture) {
			l := f.acquire()
			time.Sleep(2 * key.Retention)
			f.Advance(2 * key.Retention)
			time.Sleep(term)
			l.Finish(success)
		}, 1},
		"rolled back to what it replaced": {func(f *fixture) {
			f.acquire().Release()
			vacant, l := stored(f), f.acquire()
			rollBack(f, vacant)
			l.Finish(success)
		}, 1},
		"rolled back to an earlier revision": {func(f *fixture) {
			l, first := f.acquire(), stored(f)
			f.wantError(l.Update(nil), nil)
			rollBack(f, first)
			l.Finish(success)
		}, 1},
		"expired during an outage": {func(f *fixture) {
			l := f.acquire()
			f.down.Store(true)
			time.Sleep(2 * key.Retention)
			f.down.Store(false)
			l.Finish(success)
		}, 0},
		"never acknowledged": {func(f *fixture) {
			f.down.Store(true)
			_, _ = f.holder().Acquire(&key)
			f.down.Store(false)
			time.Sleep(time.Second)
			f.wantStatus(key.Name, record.StatusReleased)
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(f *fixture) {
				if test.run(f); f.forgotten.Load() != test.want {
					f.Errorf("%d events, want %d", f.forgotten.Load(), test.want)
				}
			})
		})
	}
}

func TestQueueWakesFollowersOnlyForNews(t *testing.T) {
	q := new(waitQueue)
	running := func(fingerprint byte) *observation {
		return observe(store.Entry{Value: (&record.Record{State: record.Claimed, Fingerprint: record.Fingerprint{fingerprint}}).Encode(), TTL: term}, nil)
	}
	for i, step := range []struct {
		seen  *observation
		wakes bool
	}{{running(1), true}, {running(1), false}, {running(2), true}, {absent, true}} {
		_, changed := q.watch()
		q.publish(step.seen)
		woken := false
		select {
		case <-changed:
			woken = true
		default:
		}
		if woken != step.wakes {
			t.Errorf("step %d: woken = %t", i, woken)
		}
	}
}

func TestObstacle(t *testing.T) {
	stored := func(state record.State, fingerprint record.Fingerprint, ttl time.Duration) *observation {
		return observe(store.Entry{Value: (&record.Record{State: state, Fingerprint: fingerprint, Retention: time.Hour}).Encode(), TTL: ttl}, nil)
	}
	takeOver, token := key, key
	takeOver.TakeOver, token.NeedsToken = true, true
	for name, test := range map[string]struct {
		seen *observation
		want [3]error // for key, takeOver and token
	}{
		"the zero value":  {new(observation), [3]error{ErrUnreadable, ErrUnreadable, ErrUnreadable}},
		"a store failure": {observe(store.Entry{}, ErrClosed), [3]error{ErrClosed, ErrClosed, ErrClosed}},
		"absent":          {absent, [3]error{nil, nil, ErrNoToken}},
		"vacant":          {stored(record.Vacant, record.Fingerprint{}, 1), [3]error{nil, nil, ErrNoToken}},
		"issued":          {stored(record.Issued, record.Fingerprint{}, 1), [3]error{}},
		"running":         {stored(record.Claimed, key.Fingerprint, time.Hour+1), [3]error{ErrRunning, ErrRunning, ErrRunning}},
		"abandoned":       {stored(record.Claimed, key.Fingerprint, time.Hour), [3]error{ErrAbandoned, nil, ErrAbandoned}},
		"another request": {stored(record.Claimed, record.Fingerprint{2}, 1), [3]error{ErrReused, ErrReused, ErrReused}},
	} {
		for i, req := range []Request{key, takeOver, token} {
			if got := req.obstacle(test.seen); !errors.Is(got, test.want[i]) {
				t.Errorf("%s, request %d: got %v, want %v", name, i, got, test.want[i])
			}
		}
	}
}

// unreplicated applies every write, and fails those that wait for replicas.
type unreplicated struct {
	*memory.Store
	waited atomic.Int64
}

func (s *unreplicated) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	entry, swapped, err := s.Store.Swap(ctx, name, old, value, ttl)
	if !store.HintsFrom(ctx).MayForget && s.waited.Add(1) <= 3 {
		return store.Entry{}, false, store.ErrUnreplicated
	}
	return entry, swapped, err
}

func TestReleaseOfARefusedClaimIsRetriedUntilReplicasHaveIt(t *testing.T) {
	inBubble(t, func(f *fixture) {
		s := &unreplicated{Store: f.Store}
		f.manager = NewManager(s, time.Second, f.manager.reporter)
		_, err := f.holder().Acquire(&key)
		f.wantError(err, store.ErrUnreplicated)
		time.Sleep(time.Minute)
		if s.waited.Load() != 4 || f.manager.Pending() != 0 {
			f.Errorf("%d writes waited for replicas and %d are pending, want the claim and three tries of its release", s.waited.Load(), f.manager.Pending())
		}
	})
}

func TestCallThatWouldRunUnguardedKeepsAClaimThatReplicasLack(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.manager = NewManager(fixedAcks{f.Store}, time.Second, f.manager.reporter)
		optional := key
		optional.LocalIfStoreDown = true
		l, err := f.holder().Acquire(&optional)
		f.wantError(errors.Join(err, l.StoreError()), nil)
		l.Cancel()
		_, err = f.holder().Acquire(&key)
		f.wantError(err, store.ErrUnreplicated)
		if time.Sleep(time.Minute); f.manager.Pending() != 0 {
			f.Error("the refused claim's release still waits for replicas")
		}
	})
}

// fixedAcks applies every write, and never has enough replicas.
type fixedAcks struct{ *memory.Store }

func (s fixedAcks) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	if entry, swapped, _ := s.Store.Swap(ctx, name, old, value, ttl); !swapped {
		return entry, false, nil
	}
	return store.Entry{}, false, store.ErrUnreplicated
}

package lease

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/store/memory"
)

// hooked runs before ahead of each operation.
type hooked struct {
	*memory.Store
	before func(ctx context.Context, name string, write bool) error
}

func (s hooked) Get(ctx context.Context, name string) (store.Entry, error) {
	if err := s.before(ctx, name, false); err != nil {
		return store.Entry{}, err
	}
	return s.Store.Get(ctx, name)
}

func (s hooked) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	if err := s.before(ctx, name, true); err != nil {
		return store.Entry{}, false, err
	}
	return s.Store.Swap(ctx, name, old, value, ttl)
}

type nobody struct{}

func (nobody) LeaseLost()  {}
func (nobody) CallerLeft() {}

func server(s store.Store, observers ...func(context.Context, event.Event)) *Manager {
	return NewManager(s, time.Second, &event.Reporter{Logger: slog.New(slog.DiscardHandler), Observers: observers})
}

func open(m *Manager, wait time.Duration) *Holder {
	h := new(Holder)
	_ = m.Open(context.Background(), h, Terms{Lease: term, WaitUntil: time.Now().Add(wait), Owner: nobody{}})
	return h
}

func shut(m *Manager) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	_ = m.Stop(ctx)
	time.Sleep(time.Minute)
}

func keyWithLock() *Request { r := key; r.NextLock = "lock"; return &r }

// goodput counts the calls that run in 4 s, on a store that does 2,000 operations a second.
func goodput(t *testing.T, perSecond int, early bool) (ok int64) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var free time.Time
		var done, delayed atomic.Int64
		m := server(hooked{memory.New(), func(ctx context.Context, _ string, _ bool) error {
			mu.Lock()
			if free.Before(time.Now()) {
				free = time.Now()
			}
			free = free.Add(time.Second / 2000)
			wait := time.Until(free)
			mu.Unlock()
			if !Sleep(ctx, wait) {
				return ctx.Err()
			}
			return nil
		}}, func(_ context.Context, e event.Event) {
			if e.Outcome == event.WriteDelayed {
				delayed.Add(1)
			}
		})
		var calls sync.WaitGroup
		random := rand.New(rand.NewPCG(1, 2))
		for i, start := 0, time.Now(); time.Since(start) < 4*time.Second; i++ {
			time.Sleep(time.Duration(random.ExpFloat64() * float64(time.Second) / float64(perSecond)))
			calls.Go(func() {
				h, req, lock := open(m, 5*time.Second), key, fmt.Sprint("lock", i)
				defer h.Close()
				if req.Name = fmt.Sprint("key", i); early {
					req.NextLock = lock
				}
				l, err := h.Acquire(&req)
				if err != nil {
					return
				}
				if _, err := h.Lock(lock, func() {}); err != nil {
					l.Cancel()
					return
				}
				l.Finish(success)
				done.Add(1)
			})
		}
		calls.Wait()
		ok = done.Load()
		t.Logf("offered %d/s early=%t: %d calls ran, %d delayed writes, %d pending at the end", perSecond, early, ok, delayed.Load(), m.Pending())
		shut(m)
	})
	return ok
}

func TestOverloadWithEarlyLock(t *testing.T) {
	for _, rate := range []int{600, 1200} {
		if late, early := goodput(t, rate, false), goodput(t, rate, true); early < late*3/4 {
			t.Errorf("at %d/s, %d calls ran with the early lock and %d without", rate, early, late)
		}
	}
}

func TestOutcomeIsStoredBeforeTheAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memory.New()
		var blip atomic.Bool
		a, b := server(s), server(hooked{s, func(_ context.Context, name string, write bool) error {
			if name == "lock" && write && blip.Swap(false) {
				return store.ErrNotApplied
			}
			return nil
		}})
		defer shut(b)
		first, _ := open(a, 0).Acquire(&key)
		time.AfterFunc(time.Second, func() { first.Release() })
		blip.Store(true)
		h, req := open(b, 5*time.Second), keyWithLock()
		req.TakeOver = true
		defer h.Close()
		l, err := h.Acquire(req)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := h.Lock("lock", func() {}); err != nil {
			t.Fatal(err)
		}
		l.Finish(success)
		if entry, _ := s.Get(t.Context(), key.Name); record.Read(entry).Status != record.StatusSucceeded {
			t.Errorf("after Finish on a healthy store the key is %s", record.Read(entry).Status)
		}
	})
}

func TestDuplicateDoesNotWaitForTheLocksNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memory.New()
		_, _, _ = s.Swap(t.Context(), key.Name, nil, success, time.Hour)
		m := server(hooked{s, func(ctx context.Context, name string, _ bool) error {
			if strings.HasPrefix(name, "lock") {
				<-ctx.Done()
			}
			return ctx.Err()
		}})
		defer shut(m)
		h, start := open(m, 5*time.Second), time.Now()
		_, err := h.Acquire(keyWithLock())
		h.Close()
		if took := time.Since(start); took > 0 || !errors.As(err, new(FinishedError)) {
			t.Errorf("got %v after %v", err, took)
		}
	})
}

func TestNoLockIsHeldWhileWaitingForAnOwner(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memory.New()
		lapsed := record.Record{State: record.Claimed, Fingerprint: key.Fingerprint, Retention: time.Hour}
		_, _, _ = s.Swap(t.Context(), key.Name, nil, lapsed.Encode(), time.Minute)
		m := server(s)
		defer shut(m)
		m.failedAt.Store(new(time.Now()))
		go func() {
			h := open(m, 5*time.Second)
			defer h.Close()
			_, _ = h.Acquire(keyWithLock())
		}()
		time.Sleep(400 * time.Millisecond)
		if entry, _ := s.Get(t.Context(), "lock"); record.Read(entry).Status == record.StatusRunning {
			t.Error("the waiting duplicate still has the lock after 400 ms")
		}
	})
}

func TestAHolderShownByAFailedGuessIsARival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memory.New()
		holder := open(server(s), 0)
		defer holder.Close()
		_, _ = holder.Lock("lock", func() {})
		start := time.Now()
		m := server(hooked{s, func(context.Context, string, bool) error {
			down := time.Since(start) > 0 // after one round trip
			if time.Sleep(time.Millisecond); down {
				return errors.New("connection refused")
			}
			return nil
		}})
		h := open(m, 5*time.Second)
		defer h.Close()
		if _, err := h.Lock("lock", func() {}); !h.SawRival.Load() {
			t.Errorf("the store showed a live holder, but SawRival is false (%v), so the call may run unguarded", err)
		}
	})
}

var (
	seeded   = rand.New(rand.NewPCG(1, 2))
	seededMu sync.Mutex
)

func below[Int ~int | ~int64](n Int) Int {
	seededMu.Lock()
	defer seededMu.Unlock()
	return seeded.N(n)
}

func TestFencesRiseAndLocksExclude(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := hooked{memory.New(), func(context.Context, string, bool) error {
			if time.Sleep(below(2 * time.Millisecond)); below(40) == 0 {
				return errors.New("connection reset")
			}
			return nil
		}}
		var calls sync.WaitGroup
		var inside, fence, ran atomic.Int64
		var runs sync.Map
		servers := []*Manager{server(s), server(s), server(s)}
		for i := range 1000 {
			time.Sleep([]time.Duration{0, 0, time.Millisecond, 10 * time.Millisecond, 10 * time.Millisecond, 300 * time.Millisecond, 61 * time.Second}[below(7)])
			calls.Go(func() {
				h, req := open(servers[max(0, below(6)-3)], time.Second), keyWithLock()
				defer h.Close()
				req.Name = fmt.Sprint("key", i/2)
				l, err := h.Acquire(req)
				if err != nil {
					return
				}
				lock, err := h.Lock("lock", func() {})
				if err != nil {
					l.Cancel()
					return
				}
				n, _ := lock.Fence()
				_, again := runs.LoadOrStore(req.Name, true)
				if holders, last := inside.Add(1), fence.Swap(n); holders != 1 || last >= n || again {
					t.Errorf("holders %d, fence %d after %d, second run %t", holders, n, last, again)
				}
				time.Sleep(below(2 * time.Millisecond))
				inside.Add(-1)
				ran.Add(1)
				l.Finish(success)
			})
		}
		calls.Wait()
		time.Sleep(time.Minute)
		for _, m := range servers {
			m.Drain(t.Context())
			if m.Pending() > 0 || len(m.queues.byName) > 0 {
				t.Errorf("%d pending, %d queues", m.Pending(), len(m.queues.byName))
			}
		}
		if ran.Load() < 300 {
			t.Errorf("only %d of 500 keys ran", ran.Load())
		}
	})
}

func TestAnsweredDuplicateDoesNotRefuseACallThatWillNotWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memory.New()
		_, _, _ = s.Swap(t.Context(), key.Name, nil, success, time.Hour)
		m := server(hooked{s, func(_ context.Context, name string, _ bool) error {
			if time.Sleep(time.Millisecond); strings.HasPrefix(name, "lock") {
				time.Sleep(time.Millisecond / 2)
			}
			return nil
		}})
		defer shut(m)
		duplicate := open(m, 5*time.Second)
		_, _ = duplicate.Acquire(keyWithLock())
		duplicate.Close()
		next := open(m, 0)
		defer next.Close()
		if _, err := next.Lock("lock", func() {}); err != nil {
			t.Errorf("no call is running, and the lock was refused: %v", err)
		}
	})
}

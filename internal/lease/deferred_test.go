package lease

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store/memory"
)

func TestEveryLeaseIsRenewedWhenMoreBeginThanCanBeDeferred(t *testing.T) {
	inBubble(t, func(f *fixture) {
		var leases []*Lease
		for i := range len(f.manager.timers.slots) + 100 {
			req := key
			req.Name = fmt.Sprint(i)
			l, err := f.holder().Acquire(&req)
			f.wantError(err, nil)
			leases = append(leases, l)
		}
		time.Sleep(term + time.Second)
		for _, l := range leases {
			f.wantStatus(l.request.Name, record.StatusRunning)
			l.Finish(success)
		}
	})
}

func TestLockIsLostOnTimeHoweverLittleOfItsLeaseIsLeft(t *testing.T) {
	for _, left := range []time.Duration{time.Millisecond, timerDelay, time.Second, term - time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			start, owner := time.Now(), new(fixture)
			m := server(hooked{memory.New(), func(ctx context.Context, _ string, _ bool) error {
				if time.Since(start) > 0 {
					<-ctx.Done()
					return ctx.Err()
				}
				time.Sleep(term - left)
				return nil
			}})
			defer shut(m)
			h := new(Holder)
			_ = m.Open(t.Context(), h, Terms{Lease: term, Owner: owner})
			if _, err := h.Lock("lock", func() {}); err != nil {
				t.Fatal(err)
			}
			synctest.Sleep(left - time.Nanosecond)
			early := owner.lost.Load()
			if synctest.Sleep(time.Nanosecond); early != 0 || owner.lost.Load() != 1 {
				t.Errorf("with %v left, %d were lost before the lease ended and %d as it did", left, early, owner.lost.Load())
			}
		})
	}
}

type watcher struct {
	nobody
	told atomic.Pointer[time.Time]
}

func (w *watcher) CallerLeft() { w.told.Store(new(time.Now())) }

func TestOwnerHearsOfItsCallerLeavingUntilItCloses(t *testing.T) {
	const never = -1
	for name, test := range map[string]struct{ grace, leaves, closes, told time.Duration }{
		"at once, with no grace":        {0, 0, time.Hour, 0},
		"at once, with a short grace":   {minDeferred - 1, 0, time.Hour, 0},
		"soon, with a long grace":       {minDeferred, 0, time.Hour, timerDelay},
		"at once, in a call that lasts": {time.Minute, time.Second, time.Hour, time.Second},
		"not after a quick call":        {time.Minute, time.Second, 0, never},
		"not after a slow call":         {time.Minute, 2 * time.Second, time.Second, never},
	} {
		synctest.Test(t, func(t *testing.T) {
			caller, leave := context.WithCancel(t.Context())
			start, h, owner := time.Now(), new(Holder), new(watcher)
			_ = server(memory.New()).Open(caller, h, Terms{Owner: owner})
			h.WatchCaller(test.grace)
			time.AfterFunc(test.leaves, leave)
			time.AfterFunc(test.closes, h.Close)
			time.Sleep(2 * time.Hour)
			told := time.Duration(never)
			if at := owner.told.Load(); at != nil {
				told = at.Sub(start)
			}
			if told != test.told {
				t.Errorf("%s: told after %v, want %v", name, told, test.told)
			}
		})
	}
}

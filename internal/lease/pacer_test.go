package lease

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/store/memory"
)

const ms = time.Millisecond

func TestCapacityAfterAnAnswer(t *testing.T) {
	for name, test := range map[string]struct {
		before  capacity
		backlog int
		took    time.Duration
		want    capacity
	}{
		"the first answer sets the base":         {capacity{1024, 0}, 100, 100 * ms, capacity{1024, 100 * ms}},
		"a quiet store keeps its limit":          {capacity{1024, 100 * ms}, 10, 110 * ms, capacity{1024, 100 * ms}},
		"a quick answer raises it":               {capacity{10, 100 * ms}, 10, 125 * ms, capacity{12, 100 * ms}},
		"a queue shows what fits":                {capacity{1024, 100 * ms}, 100, 300 * ms, capacity{133, 100 * ms}},
		"a long queue must shrink":               {capacity{1024, 100 * ms}, 100, 800 * ms, capacity{49, 100 * ms}},
		"but not to nothing":                     {capacity{10, 100 * ms}, 5, 990 * ms, capacity{minLimit, 100 * ms}},
		"there is a ceiling":                     {capacity{maxLimit, ms}, 3000, 0, capacity{maxLimit, 0}},
		"slow with nothing ahead means far away": {capacity{1024, ms}, 1, 700 * ms, capacity{1024, 700 * ms}},
		"a quicker answer lowers the base":       {capacity{1024, 700 * ms}, 50, 100 * ms, capacity{1024, 100 * ms}},
	} {
		if got := test.before.after(test.backlog, test.took, time.Second); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

// pool models a store behind connections that each take one operation at a
// time. An operation keeps its connection and lands even if its caller has left.
type pool struct {
	*memory.Store
	connections chan struct{}
	trip        time.Duration
	stallEnd    atomic.Int64 // in Unix nanoseconds
	// stuck picks the names whose operations take no connection and get no answer.
	stuck func(name string) bool
}

func (p *pool) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	if p.stuck != nil && p.stuck(name) {
		<-ctx.Done()
		return store.Entry{}, false, ctx.Err()
	}
	select {
	case p.connections <- struct{}{}:
	case <-ctx.Done():
		return store.Entry{}, false, errors.Join(store.ErrNotApplied, ctx.Err())
	}
	if sendBy := store.HintsFrom(ctx).SendBy; !sendBy.IsZero() && time.Now().After(sendBy) {
		<-p.connections
		return store.Entry{}, false, store.ErrNotApplied
	}
	var entry store.Entry
	var swapped bool
	answered := make(chan struct{})
	time.AfterFunc(p.trip+max(0, time.Until(time.Unix(0, p.stallEnd.Load()))), func() {
		entry, swapped, _ = p.Store.Swap(ctx, name, old, value, ttl)
		<-p.connections
		close(answered)
	})
	select {
	case <-answered:
		return entry, swapped, nil
	case <-ctx.Done():
		return store.Entry{}, false, ctx.Err()
	}
}

// load makes calls that arrive at a fixed rate, whatever the answers.
type load struct {
	*pool
	manager     *Manager
	capacity    float64 // in calls a second
	keys        int
	calls       sync.WaitGroup
	mostPending int
}

// tally counts the calls that arrived in one period.
type tally struct{ served, refused atomic.Int64 }

func underLoad(t *testing.T, connections int, trip time.Duration, test func(*testing.T, *load)) {
	t.Run(fmt.Sprintf("%d connections %v away", connections, trip), func(t *testing.T) {
		t.Parallel()
		synctest.Test(t, func(t *testing.T) {
			l := &load{pool: &pool{Store: memory.New(), connections: make(chan struct{}, connections), trip: trip}}
			l.manager = NewManager(l.pool, time.Second, &event.Reporter{Logger: slog.New(slog.DiscardHandler)})
			l.capacity = float64(connections) / trip.Seconds() / 2
			test(t, l)
			l.calls.Wait()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			defer cancel()
			if err := l.manager.Stop(ctx); err != nil && l.stuck == nil {
				t.Error(err)
			}
			time.Sleep(2 * time.Second) // for the retries under way
		})
	})
}

// offer sends a multiple of the store's capacity for d.
func (l *load) offer(multiple float64, d time.Duration) *tally {
	counts, gap := new(tally), time.Duration(float64(time.Second)/(multiple*l.capacity))
	for range d / gap {
		l.keys++
		request := Request{Name: strconv.Itoa(l.keys), Retention: time.Hour}
		l.calls.Go(func() {
			h := new(Holder)
			_ = l.manager.Open(context.Background(), h, Terms{Lease: term, Owner: new(fixture)})
			defer h.Close()
			if lease, err := h.Acquire(&request); err == nil {
				lease.Finish(success)
				counts.served.Add(1)
			} else if l.stuck == nil || !l.stuck(request.Name) {
				counts.refused.Add(1)
			}
		})
		time.Sleep(gap)
		l.mostPending = max(l.mostPending, l.manager.Pending())
	}
	return counts
}

// wantRecovery checks that nothing is refused from two seconds on.
func (l *load) wantRecovery(t *testing.T) {
	t.Helper()
	l.offer(0.5, 2*time.Second)
	after := l.offer(0.5, 3*time.Second)
	l.calls.Wait()
	if after.refused.Load() > 0 || after.served.Load() == 0 {
		t.Errorf("from 2 s on, %d calls were served and %d refused", after.served.Load(), after.refused.Load())
	}
	if limit := 2 * l.capacity; float64(l.mostPending) > max(limit, 20) {
		t.Errorf("%d writes were pending at once", l.mostPending)
	}
}

// eachStore models a small SQL pool near and far, and Redis's batches far away.
func eachStore(t *testing.T, test func(*testing.T, *load)) {
	t.Parallel()
	underLoad(t, 1, 2*ms, test)
	underLoad(t, 4, 5*ms, test)
	underLoad(t, 4, 300*ms, test)
	underLoad(t, 128, 300*ms, test)
}

func TestServiceResumesAfterAStall(t *testing.T) {
	eachStore(t, func(t *testing.T, l *load) {
		l.offer(0.5, 2*time.Second)
		l.stallEnd.Store(time.Now().Add(4 * time.Second).UnixNano())
		l.offer(0.5, 4*time.Second)
		l.wantRecovery(t)
	})
}

func TestASpikeIsServedAtCapacity(t *testing.T) {
	eachStore(t, func(t *testing.T, l *load) {
		const lasts = 10 * time.Second
		l.offer(0.5, 2*time.Second)
		served := l.offer(10, lasts).served.Load() // by the spike's end
		share := float64(served) / lasts.Seconds() / l.capacity
		if t.Logf("%.0f%% of capacity, %d pending at most", 100*share, l.mostPending); share < 0.8 {
			t.Error("want 80% of capacity")
		}
		l.wantRecovery(t)
	})
}

func TestAStuckNodeRefusesNoOtherKey(t *testing.T) {
	t.Parallel()
	for _, trip := range []time.Duration{5 * ms, 300 * ms} {
		underLoad(t, int(trip/ms), trip, func(t *testing.T, l *load) {
			l.stuck = func(name string) bool { return crc32.ChecksumIEEE([]byte(name))%2 == 0 }
			counts := l.offer(1, 10*time.Second)
			if l.calls.Wait(); counts.refused.Load() > 0 || counts.served.Load() == 0 {
				t.Errorf("%d calls were served and %d refused", counts.served.Load(), counts.refused.Load())
			}
		})
	}
}

func TestAStoreThatIsOnlyFarAwayServesEveryCall(t *testing.T) {
	underLoad(t, 2000, 700*ms, func(t *testing.T, l *load) {
		counts := l.offer(0.3, 5*time.Second)
		if l.calls.Wait(); counts.refused.Load() > 0 {
			t.Errorf("%d calls were refused", counts.refused.Load())
		}
	})
}

func BenchmarkPacingAnOperation(b *testing.B) {
	m := NewManager(memory.New(), time.Second, nil)
	b.ReportAllocs()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			_, _ = (&paced{manager: m, caller: b.Context()}).get(time.Now(), "name")
		}
	})
}

package batcher

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// doubler is a server that doubles numbers, after a wait before and another after it takes a batch.
type doubler struct {
	Batcher[int]
	trips, taken, inline atomic.Int32
}

func newDoubler(before, after time.Duration) *doubler {
	d := new(doubler)
	d.Inline = func(*Op[int], time.Duration) bool { return false }
	d.Send = func(b *Batch[int]) bool {
		time.Sleep(before)
		ops := b.Take()
		time.Sleep(after)
		for _, op := range ops {
			op.Work *= 2
		}
		if b.Inline {
			d.inline.Add(1)
		}
		d.trips.Add(1)
		d.taken.Add(int32(len(ops)))
		return true
	}
	return d
}

func TestCallersShareTripsAndGetTheirOwnResults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(0, ms)
		var callers sync.WaitGroup
		for i := range 1000 {
			callers.Go(func() {
				op := &Op[int]{Work: i}
				if sent, err := d.Do(t.Context(), op); !sent || err != nil || op.Work != 2*i {
					t.Errorf("%d: got %d, %t, %v", i, op.Work, sent, err)
				}
			})
		}
		callers.Wait()
		if trips := d.trips.Load(); trips > 40 {
			t.Errorf("1,000 operations took %d round trips", trips)
		}
	})
}

func TestCallerWhoLeavesLearnsWhetherItsOperationWasSent(t *testing.T) {
	for name, test := range map[string]struct {
		before, after time.Duration
		sent          int32
	}{
		"before it is taken": {2 * time.Second, 0, 0},
		"after it is taken":  {0, 2 * time.Second, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			d, start := newDoubler(test.before, test.after), time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			sent, err := d.Do(ctx, new(Op[int]))
			took := time.Since(start)
			time.Sleep(time.Minute)
			if sent != (test.sent == 1) || d.taken.Load() != test.sent || !errors.Is(err, context.DeadlineExceeded) || took != time.Second {
				t.Errorf("%s: got %t and %v after %v, and the server %d operations", name, sent, err, took, d.taken.Load())
			}
		})
	}
}

func TestOperationWithNoTimeLeftIsNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(995*ms, 0)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if sent, err := d.Do(ctx, new(Op[int])); sent || !errors.Is(err, errTooLate) || d.taken.Load() != 0 {
			t.Errorf("got %t and %v", sent, err)
		}
	})
}

func TestLoneCallerSendsForItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(0, ms)
		d.Inline = func(*Op[int], time.Duration) bool { return true }
		for range 10 {
			if _, err := d.Do(t.Context(), new(Op[int])); err != nil {
				t.Fatal(err)
			}
		}
		if inline := d.inline.Load(); inline != 10 {
			t.Errorf("%d of 10 were sent inline", inline)
		}
	})
}

func TestLateJoinerOfAnOldBatchIsSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &Batcher[int]{MaxSenders: 1, Inline: func(*Op[int], time.Duration) bool { return false }}
		trips := []time.Duration{600 * ms, 1200 * ms, ms}
		b.Send = func(batch *Batch[int]) bool {
			batch.Take()
			time.Sleep(trips[0])
			trips = trips[1:]
			return len(trips) == 2
		}
		do := func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err := b.Do(ctx, new(Op[int]))
			return err
		}
		for _, pause := range []time.Duration{600 * ms, 10 * ms, 1180 * ms} { // the last opens the batch
			go func() { _ = do() }()
			time.Sleep(pause)
		}
		if err := do(); err != nil {
			t.Errorf("after waiting 10 ms of its 1 s: %v", err)
		}
	})
}

func TestLargeValuesToADistantServerGoAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDoubler(0, 300*ms)
		_, _ = d.Do(t.Context(), new(Op[int])) // which shows the distance
		var callers sync.WaitGroup
		start := time.Now()
		for range 12 {
			callers.Go(func() { _, _ = d.Do(t.Context(), &Op[int]{Bytes: maxBatchBytes}) })
		}
		if callers.Wait(); time.Since(start) != 300*ms {
			t.Errorf("they took %v, want one round trip", time.Since(start))
		}
	})
}

func TestOneOfSeveralServersGetsASecondTripOnlyForAFullBatch(t *testing.T) {
	for callers, want := range map[int]time.Duration{1: 2 * ms, 32: ms + ms/10} {
		synctest.Test(t, func(t *testing.T) {
			d, start := newDoubler(0, ms), time.Now()
			d.OneOfSeveral = true
			var all sync.WaitGroup
			call := func() { _, _ = d.Do(t.Context(), new(Op[int])) }
			all.Go(call)
			time.Sleep(ms / 10)
			for range callers {
				all.Go(call)
			}
			if all.Wait(); time.Since(start) != want {
				t.Errorf("%d callers behind a round trip ended after %v, want %v", callers, time.Since(start), want)
			}
		})
	}
}

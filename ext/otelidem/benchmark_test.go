package otelidem_test

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/otelidem"
	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/testenv/testredis"
)

// BenchmarkEvent times the observer alone, on a first call's event.
func BenchmarkEvent(b *testing.B) {
	observe := core.Of(newFixture(b).guard()).Observer
	event := core.Event{Method: guarded, Outcome: core.OutcomeSucceeded, Record: "record", StoreTime: roundTrip}
	b.ReportAllocs()
	for b.Loop() {
		observe(context.Background(), event)
	}
}

// BenchmarkFirstCalls reports the share of its speed that a guard on Redis
// keeps with metrics on. The two guards take short turns, so that the
// machine's drift falls on both; one iteration is a turn of each.
func BenchmarkFirstCalls(b *testing.B) {
	const callers, callsPerTurn = 64, 4096
	server := testredis.Start(b)
	plain := newGuard(b, idempotency.NewRedisStore(server.Client()))
	observed := newGuard(b, idempotency.NewRedisStore(server.Client()), otelidem.Observe(newFixture(b).provider))

	var lastKey atomic.Int64
	turn := func(guard *idempotency.Guard) float64 {
		start, end := time.Now(), lastKey.Load()+callsPerTurn
		var group sync.WaitGroup
		for range callers {
			group.Go(func() {
				for key := lastKey.Add(1); key <= end; key = lastKey.Add(1) {
					if err := call(context.Background(), guard, guarded, strconv.FormatInt(key, 10), nil); err != nil {
						b.Error(err)
						return
					}
				}
			})
		}
		group.Wait()
		return callsPerTurn / time.Since(start).Seconds()
	}

	var speeds, shares []float64
	for b.Loop() {
		var without, with float64
		if len(shares)%2 == 0 {
			without, with = turn(plain), turn(observed)
		} else {
			with, without = turn(observed), turn(plain)
		}
		speeds, shares = append(speeds, without), append(shares, 100*with/without)
	}
	b.ReportMetric(median(speeds), "plain-calls/s")
	b.ReportMetric(median(shares), "%kept")
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

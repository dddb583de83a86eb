package otelidem_test

import (
	"context"
	"testing"

	"github.com/idempotency/idempotency/internal/core"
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

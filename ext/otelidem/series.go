package otelidem

import (
	"maps"
	"strings"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

const (
	// maxMethods bounds the series of a program that makes up job names.
	maxMethods  = 256
	otherMethod = "_OTHER"
)

// alarming outcomes are reported from zero. A series that first appears at one
// shows no increase, and its alert would miss that event.
var alarming = []labels{
	{outcome: strings.ToLower(wire.OutcomeUnknown)},
	{outcome: strings.ToLower(wire.StoreUnavailable)},
	{outcome: core.OutcomeMisconfigured},
	{outcome: string(engine.LeaseLost), background: true},
	{outcome: string(engine.WriteDropped), background: true},
}

type labels struct {
	method, outcome string
	background      bool
}

// series is one counter, with its attributes built once.
type series struct {
	count     atomic.Int64
	byOutcome metric.ObserveOption
	byMethod  []metric.RecordOption
}

// seriesTable is read without a lock, and copied to add a series.
type seriesTable struct {
	current atomic.Pointer[map[labels]*series]

	mu      sync.Mutex // guards methods, and is held to replace current
	methods map[string]bool
}

func (t *seriesTable) snapshot() map[labels]*series {
	if current := t.current.Load(); current != nil {
		return *current
	}
	return nil
}

func (t *seriesTable) find(l labels) *series {
	if s := t.snapshot()[l]; s != nil {
		return s
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.methods[l.method] && len(t.methods) >= maxMethods {
		l.method = otherMethod
	}
	if s := t.snapshot()[l]; s != nil {
		return s
	}
	if t.methods == nil {
		t.methods = map[string]bool{}
	}
	t.methods[l.method] = true

	next := map[labels]*series{l: newSeries(l)}
	for _, alarm := range alarming {
		alarm.method = l.method
		next[alarm] = newSeries(alarm)
	}
	maps.Copy(next, t.snapshot())
	t.current.Store(&next)
	return next[l]
}

func newSeries(l labels) *series {
	method := methodKey.String(l.method)
	return &series{
		byOutcome: metric.WithAttributeSet(attribute.NewSet(method, outcomeKey.String(l.outcome))),
		byMethod:  []metric.RecordOption{metric.WithAttributeSet(attribute.NewSet(method))},
	}
}

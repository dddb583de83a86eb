// Package otelidem reports a guard's decisions as OpenTelemetry metrics and
// span attributes. docs/operations.md lists them.
package otelidem

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/core"
)

const (
	instrumentationScope = "github.com/idempotency/idempotency/ext/otelidem"

	methodKey  = attribute.Key("idempotency.method")
	outcomeKey = attribute.Key("idempotency.outcome")
	recordKey  = attribute.Key("idempotency.record")

	// These name both a histogram and a span attribute.
	storeDuration = "idempotency.store.duration"
	waitDuration  = "idempotency.wait.duration"
)

var (
	storeBuckets = []float64{0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5}
	waitBuckets  = []float64{0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10}
)

// Observe returns the option that makes a guard report metrics to provider, or
// to the global provider if that is nil. It starts no span: it sets attributes
// on the one in the call's context. Guards that share a provider add up.
func Observe(provider metric.MeterProvider) idempotency.Option {
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	return func(guard *idempotency.Guard) error {
		o := &observer{guard: core.Of(guard)}
		if err := o.register(provider.Meter(instrumentationScope)); err != nil {
			return fmt.Errorf("otelidem: %w", err)
		}
		return idempotency.WithObserver(o.observe)(guard)
	}
}

type observer struct {
	guard *core.Core
	// started is set by the first event. Until then guard may be half built.
	started atomic.Bool
	table   seriesTable

	storeTime, waitTime metric.Float64Histogram
}

// register makes the counters observable ones, which cost a call only an atomic add.
func (o *observer) register(meter metric.Meter) error {
	decisions, decisionsErr := meter.Int64ObservableCounter("idempotency.decisions", metric.WithUnit("{call}"),
		metric.WithDescription("Calls that the guard decided on."))
	incidents, incidentsErr := meter.Int64ObservableCounter("idempotency.incidents", metric.WithUnit("{incident}"),
		metric.WithDescription("Failed renewals, lost leases, and writes that were delayed, landed late or were dropped."))
	pending, pendingErr := meter.Int64ObservableUpDownCounter("idempotency.pending_writes", metric.WithUnit("{record}"),
		metric.WithDescription("Records that the guard has yet to write."))
	var storeErr, waitErr error
	o.storeTime, storeErr = meter.Float64Histogram(storeDuration, metric.WithUnit("s"),
		metric.WithDescription("Time that a call spent on the store."), metric.WithExplicitBucketBoundaries(storeBuckets...))
	o.waitTime, waitErr = meter.Float64Histogram(waitDuration, metric.WithUnit("s"),
		metric.WithDescription("Time that a call waited for another's key or lock."), metric.WithExplicitBucketBoundaries(waitBuckets...))
	if err := errors.Join(decisionsErr, incidentsErr, pendingErr, storeErr, waitErr); err != nil {
		return err
	}

	_, err := meter.RegisterCallback(func(_ context.Context, sink metric.Observer) error {
		for labels, s := range o.table.snapshot() {
			counter := decisions
			if labels.background {
				counter = incidents
			}
			sink.ObserveInt64(counter, s.count.Load(), s.byOutcome)
		}
		// An event's PendingWrites would go stale on a guard that falls idle.
		if o.started.Load() {
			sink.ObserveInt64(pending, int64(o.guard.Engine.Pending()))
		}
		return nil
	}, decisions, incidents, pending)
	return err
}

func (o *observer) observe(ctx context.Context, event idempotency.Event) {
	if !o.started.Load() {
		o.started.Store(true)
	}
	s := o.table.find(labels{event.Method, event.Outcome, event.Background})
	s.count.Add(1)
	if event.StoreTime > 0 {
		o.storeTime.Record(ctx, event.StoreTime.Seconds(), s.byMethod...)
	}
	if event.Waited > 0 {
		o.waitTime.Record(ctx, event.Waited.Seconds(), s.byMethod...)
	}
	if span := trace.SpanFromContext(ctx); span.IsRecording() {
		annotate(span, event)
	}
}

func annotate(span trace.Span, event idempotency.Event) {
	attributes := append(make([]attribute.KeyValue, 0, 4), outcomeKey.String(event.Outcome))
	if event.Record != "" {
		attributes = append(attributes, recordKey.String(event.Record))
	}
	if event.StoreTime > 0 {
		attributes = append(attributes, attribute.Float64(storeDuration, event.StoreTime.Seconds()))
	}
	if event.Waited > 0 {
		attributes = append(attributes, attribute.Float64(waitDuration, event.Waited.Seconds()))
	}
	span.SetAttributes(attributes...)
}

package guard

import (
	"context"
	"encoding/hex"
	"fmt"
	"log/slog"
	"os"
	"sync"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/record"
)

var serverName = sync.OnceValue(func() []byte {
	host, _ := os.Hostname()
	return fmt.Appendf(nil, "%.64s/%d", host, os.Getpid())
})

// describe returns the details of the call's claim, and sets the labels of its log lines.
// They tell an operator which call is stuck, and never hold a key, a caller or an unmarked field.
func (c *Call) describe(request proto.Message) []byte {
	var rest *record.Details
	if labels := c.Policy.LabelsOf(request); labels != nil || c.Policy.Resumable {
		rest = &record.Details{Labels: labels}
	}
	if c.Policy.Resumable {
		seed := record.NewOwner()
		rest.Journal = &record.Journal{Seed: seed[:], Caller: c.Target.Identity.Caller(c.Target.Scope)}
	}
	var labels []slog.Attr
	for _, label := range rest.GetLabels() {
		labels = append(labels, slog.String(string(label.GetName()), string(label.GetValue())))
	}
	if labels != nil {
		c.labels = []slog.Attr{slog.GroupAttrs("labels", labels...)}
	}
	return record.NewDetails(c.Policy.Method, c.start, serverName(), c.guard.TraceID(c.caller), rest)
}

// claimDetails returns the details of the call's lease, to be changed and stored again.
func (c *Call) claimDetails() *record.Details {
	if c.details == nil {
		c.details, _ = (&record.Record{Details: c.lease.Details()}).ReadDetails() // this call encoded them
	}
	return c.details
}

// detailsAfter returns the encoded details of a run that has failed.
func (c *Call) detailsAfter(failure *status.Status) []byte {
	c.claimDetails().Code = uint32(failure.Code())
	return c.details.Encode()
}

// traceParent returns the trace id in a W3C traceparent entry, or nil. Zeros are no id.
func traceParent(ctx context.Context) []byte {
	const start, end = len("00-"), len("00-") + 32
	for _, value := range metadata.ValueFromIncomingContext(ctx, "traceparent") {
		if len(value) > end {
			if id, err := hex.DecodeString(value[start:end]); err == nil && [16]byte(id) != [16]byte{} {
				return id
			}
		}
	}
	return nil
}

package core

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/wire"
)

// handlerContext shows a handler its call, hides the key's metadata so that it
// cannot be forwarded, and records the headers that the handler sets. Doing so
// in Value costs nothing for a handler that never looks.
type handlerContext struct {
	context.Context
	call   *Call
	stream recorder

	hide     sync.Once
	incoming metadata.MD
}

type callKey struct{}

// gRPC's context keys are private, but it shows them to any context it asks.
var (
	streamKey   = keyAskedBy(func(ctx context.Context) { grpc.ServerTransportStreamFromContext(ctx) })
	incomingKey = keyAskedBy(func(ctx context.Context) { metadata.FromIncomingContext(ctx) })
)

type keySpy struct {
	context.Context
	key any
}

func (s *keySpy) Value(key any) any {
	s.key = key
	return nil
}

func keyAskedBy(ask func(context.Context)) any {
	spy := &keySpy{Context: context.Background()}
	ask(spy)
	return spy.key
}

func (c *Call) handlerContext() context.Context {
	h := &c.handler
	h.call, h.stream.caller = c, c.caller
	// An outer interceptor may have forwarded the metadata already.
	if outgoing, ok := metadata.FromOutgoingContext(h.Context); ok {
		h.Context = metadata.NewOutgoingContext(h.Context, c.withoutKey(outgoing))
	}
	return h
}

func (h *handlerContext) Value(key any) any {
	if key == (callKey{}) {
		return h.call
	}
	value := h.Context.Value(key)
	switch {
	case value == nil:
	case key == incomingKey:
		h.hide.Do(func() { h.incoming = h.call.withoutKey(value.(metadata.MD)) })
		return h.incoming
	case key == streamKey && !needsRealStream():
		return &h.stream
	}
	return value
}

func (c *Call) withoutKey(md metadata.MD) metadata.MD {
	md = maps.Clone(md)
	maps.DeleteFunc(md, func(name string, _ []string) bool {
		name = strings.ToLower(name)
		return name == c.core.KeyEntry || name == wire.KeyEntry || name == wire.ReplayEntry || slices.Contains(c.KeyEntries, name)
	})
	return md
}

// From returns the call whose handler has ctx, or nil.
func From(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// Guarded reports whether the call holds a claim on its key.
func (c *Call) Guarded() bool { return c.claim != nil }

// Takeover reports whether an earlier run may have taken effect.
func (c *Call) Takeover() bool { return c.claim != nil && c.claim.Takeover() }

// Fence returns the fencing number of a lock that the call holds.
func (c *Call) Fence(resource policy.Resource) (int64, bool) {
	if i := slices.Index(c.Resources, resource); i >= 0 && i < len(c.fences) {
		return c.fences[i], true
	}
	return 0, false
}

// SentRandomKey notes an outgoing call that another run would not repeat, but double.
func (c *Call) SentRandomKey() { c.sentRandomKey.Store(true) }

// Step returns the seed of the key for one of the handler's outgoing calls.
// Without a key of its own, a run has random seeds that hold for that run.
func (c *Call) Step(name string) [16]byte {
	if c.Key != nil {
		return c.identity.Step(name)
	}
	c.SentRandomKey()
	c.randomSteps.CompareAndSwap(nil, new(record.Identify(record.KindKey, rand.Text(), "")))
	return c.randomSteps.Load().Step(name)
}

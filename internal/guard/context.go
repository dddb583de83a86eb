package guard

import (
	"context"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/wire"
)

type callKey struct{}

// From returns the call whose handler has ctx, or nil.
func From(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// handlerContext holds the call, and hides its key from the handler.
type handlerContext struct {
	context.Context
	call *Call

	// Copying the incoming metadata costs a tenth of a call, so it waits for a handler that reads it.
	hide   sync.Once
	hidden context.Context
}

func (c *Call) handlerContext() context.Context {
	c.values.Context, c.values.call = c.ctx, c
	if md, ok := metadata.FromOutgoingContext(c.ctx); ok { // an outer interceptor may have forwarded the key already
		c.values.Context = metadata.NewOutgoingContext(c.ctx, c.withoutKey(md))
	}
	return &c.values
}

func (h *handlerContext) Value(key any) any {
	if key == (callKey{}) {
		return h.call
	}
	value := h.Context.Value(key)
	if _, mayBeIncoming := value.(metadata.MD); !mayBeIncoming {
		return value
	}
	h.hide.Do(func() {
		h.hidden = h.Context
		if md, ok := metadata.FromIncomingContext(h.Context); ok {
			h.hidden = metadata.NewIncomingContext(h.Context, h.call.withoutKey(md))
		}
	})
	return h.hidden.Value(key)
}

// Hides reports whether an entry is kept from the handler, so that one which forwards
// its metadata cannot pass the key on, nor make its own first attempts look like retries.
func (c *Call) Hides(entry string) bool {
	return entry == wire.KeyEntry || entry == wire.ReplayEntry || entry == wire.AttemptEntry || entry == wire.OldAttemptEntry ||
		entry == c.guard.Policies.KeyEntry || slices.Contains(c.Target.Entries, entry)
}

func (c *Call) withoutKey(md metadata.MD) metadata.MD {
	maps.DeleteFunc(md, func(entry string, _ []string) bool { return c.Hides(entry) })
	return md
}

// Package incoming answers RPCs under a guard. The gRPC and Connect interceptors
// both use it, so that the two cannot answer differently.
package incoming

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record/answer"
	"github.com/idempotency/idempotency/internal/wire"
)

var replayedHeader = metadata.Pairs(wire.ReplayedEntry, "true")

// NewRequest describes an RPC to the guard. One that needs neither a key nor a
// lock is not guarded, and goes straight to its handler.
func NewRequest(ctx context.Context, g *guard.Guard, method string, req any) (r guard.Request, guarded bool) {
	r.Message = policy.Message(req)
	r.Policy = g.Policies.For(method, r.Message)
	r.LocksOnly = !r.Policy.NeedsKey(ctx, r.Message)
	return r, !r.LocksOnly || len(r.Policy.Locks) > 0
}

// Serve answers a guarded RPC, and sets the guard's metadata on ctx's stream.
// ownPushback returns the pushback values that the handler tried to send.
func Serve(ctx context.Context, g *guard.Guard, r guard.Request, ownPushback func() []string, handler func(context.Context) (any, error)) (any, error) {
	var response any
	var running *guard.Call
	defer func() {
		if running != nil && running.Kept() { // its handler has panicked
			_ = grpc.SetTrailer(ctx, metadata.Pairs(wire.PushbackEntry, "-1"))
		}
	}()
	r.WantsReplay = wire.AsksReplay(metadata.ValueFromIncomingContext(ctx, wire.ReplayEntry))
	result := g.Do(ctx, r, func(ctx context.Context) (_ proto.Message, err error) {
		running = guard.From(ctx)
		response, err = handler(ctx)
		return policy.Message(response), err
	})
	running = nil

	// Setting metadata fails only when there is no stream, or no caller left on it.
	if result.Replayed != nil {
		_ = grpc.SetHeader(ctx, replayedHeader)
		if header := result.Replayed.GetHeader(); header != nil {
			_ = grpc.SetHeader(ctx, answer.Metadata(header))
		}
		if trailer := result.Replayed.GetTrailer(); trailer != nil {
			_ = grpc.SetTrailer(ctx, answer.Metadata(trailer))
		}
	}
	if result.Err != nil {
		if delay := result.Pushback(ownPushback()); delay != "" {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(wire.PushbackEntry, delay))
		}
		return nil, result.Err
	}
	if result.Response != nil {
		return protoadapt.MessageV1Of(result.Response), nil
	}
	return response, nil
}

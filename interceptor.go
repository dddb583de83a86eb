package idempotency

import (
	"context"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/incoming"
)

// UnaryServerInterceptor returns the guard's interceptor. Chain it after
// authentication and authorisation: a replay never reaches what comes later.
func (g *Guard) UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	return interceptor{guard.Of(g)}.intercept
}

type interceptor struct{ *guard.Guard }

func (g interceptor) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	r, guarded := incoming.NewRequest(ctx, g.Guard, info.FullMethod, req)
	if !guarded {
		response, err := handler(ctx, req)
		return response, g.Passed(ctx, r.Policy, r.Message, err)
	}
	stream := &recorder{caller: ctx}
	r.Headers = stream
	return incoming.Serve(ctx, g.Guard, r, stream.ownPushback, func(ctx context.Context) (any, error) {
		return handler(stream.attach(ctx), req)
	})
}

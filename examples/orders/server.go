package main

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/reflection"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/orders/ordersv1"
	"github.com/idempotency/idempotency/ext/tokens"
)

// userEntry names the caller. In production only an authenticating proxy may
// set it; without one, pass a ScopeFunc that reads the authenticated user.
const userEntry = "x-user-id"

// drainTime is how long open calls get at shutdown.
const drainTime = 5 * time.Second

// start serves service on addr until stop is called.
func start(ctx context.Context, addr string, rdb *redis.Client, service *orderService) (bound string, stop func() error, err error) {
	guard, err := idempotency.New(idempotency.NewRedisStore(rdb), idempotency.ScopeFromMetadata(userEntry))
	if err != nil {
		return "", nil, err
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(guard.UnaryServerInterceptor()))
	ordersv1.RegisterOrderServiceServer(server, service)
	tokens.Register(server, guard)
	reflection.Register(server)

	// A broken rule or an unfit Redis stops the start, not the first customer.
	if _, _, err := guard.Check(ctx, server); err != nil {
		return "", nil, errors.Join(err, guard.Close())
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return "", nil, errors.Join(err, guard.Close())
	}
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()

	return listener.Addr().String(), func() error {
		// An idle stream, such as reflection's, would hold GracefulStop for ever.
		defer time.AfterFunc(drainTime, server.Stop).Stop()
		server.GracefulStop()
		err := <-served
		if errors.Is(err, grpc.ErrServerStopped) {
			err = nil
		}
		return errors.Join(err, guard.Close())
	}, nil
}

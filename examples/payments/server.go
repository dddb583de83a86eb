package main

import (
	"context"
	"errors"
	"net"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/ext/pgstore"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"
)

const transferMethod = paymentsv1.PaymentService_Transfer_FullMethodName

// server guards transfers in PostgreSQL, and everything else in Redis.
type server struct {
	addr                string
	grpc                *grpc.Server
	onRedis, onPostgres *idempotency.Guard
}

// startServer serves on loopback. records has a pool of its own, so that
// handlers cannot starve it. options go to the guard on Redis.
func startServer(ctx context.Context, rdb *redis.Client, db *pgxpool.Pool, records *pgstore.Store, options ...idempotency.Option) (*server, error) {
	// Trust this entry only behind a proxy that authenticates callers and sets it.
	scope := idempotency.ScopeFromMetadata("x-user-id")
	notTransfers := idempotency.WithMethod(transferMethod, &idempotencyv1.MethodRules{Disabled: true})
	onRedis, err := idempotency.New(idempotency.NewRedisStore(rdb), scope, append(options, notTransfers)...)
	if err != nil {
		return nil, err
	}
	onPostgres, err := idempotency.New(records, scope)
	if err != nil {
		return nil, errors.Join(err, onRedis.Close())
	}
	s := &server{onRedis: onRedis, onPostgres: onPostgres}
	s.grpc = grpc.NewServer(grpc.ChainUnaryInterceptor(s.guard))
	paymentsv1.RegisterPaymentServiceServer(s.grpc, &service{db: db, records: records})
	if err := s.listen(ctx); err != nil {
		return nil, errors.Join(err, s.stop())
	}
	return s, nil
}

func (s *server) guard(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	guard := s.onRedis
	if info.FullMethod == transferMethod {
		guard = s.onPostgres
	}
	return guard.UnaryServerInterceptor()(ctx, request, info, handler)
}

func (s *server) listen(ctx context.Context) error {
	for _, guard := range []*idempotency.Guard{s.onRedis, s.onPostgres} {
		if _, _, err := guard.Check(ctx, s.grpc); err != nil {
			return err
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.addr = listener.Addr().String()
	go func() { _ = s.grpc.Serve(listener) }() // until stop
	return nil
}

func (s *server) stop() error {
	s.grpc.GracefulStop()
	return errors.Join(s.onRedis.Close(), s.onPostgres.Close())
}

// Shop is a new user's first guarded server. It prints its address and serves
// until its standard input closes.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	idempotencyv1 "github.com/idempotency/idempotency/proto/idempotency/v1"

	shopv1 "example.com/shop/gen/shop/v1"
)

type shop struct {
	shopv1.UnimplementedShopServiceServer
	runs     atomic.Int64
	overlaps sync.Map // by key: a channel that is told of each IN_PROGRESS
}

// PlaceOrder numbers its runs, so that a client can see a second one. The item
// "slow" lasts until a duplicate has been told IN_PROGRESS.
func (s *shop) PlaceOrder(ctx context.Context, request *shopv1.PlaceOrderRequest) (*shopv1.PlaceOrderResponse, error) {
	run := s.runs.Add(1)
	switch request.GetItem() {
	case "taken":
		return nil, status.Error(codes.AlreadyExists, "that item is taken")
	case "broken":
		return nil, status.Error(codes.Unavailable, "the warehouse hung up")
	case "slow":
		call, _ := idempotency.FromContext(ctx)
		select {
		case <-s.overlap(call.Key):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return &shopv1.PlaceOrderResponse{OrderId: run}, nil
}

func (s *shop) overlap(key string) chan struct{} {
	channel, _ := s.overlaps.LoadOrStore(key, make(chan struct{}, 1))
	return channel.(chan struct{})
}

func (s *shop) observe(ctx context.Context, event idempotency.Event) {
	if event.Outcome == "in_progress" {
		select {
		case s.overlap(metadata.ValueFromIncomingContext(ctx, "idempotency-key")[0]) <- struct{}{}:
		default:
		}
	}
}

func main() {
	if err := serve(); err != nil {
		log.Fatal(err)
	}
}

func serve() error {
	service := new(shop)
	guard, err := idempotency.New(idempotency.NewMemoryStore(), idempotency.GlobalScope(), idempotency.WithObserver(service.observe),
		idempotency.WithMethod(shopv1.ShopService_PlaceOrder_FullMethodName, &idempotencyv1.MethodRules{Wait: durationpb.New(0)}))
	if err != nil {
		return err
	}
	defer guard.Close()
	server := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	shopv1.RegisterShopServiceServer(server, service)
	if err := checkAnnotation(server); err != nil {
		return err
	}

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(listener.Addr())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		server.Stop()
	}()
	return server.Serve(listener)
}

// checkAnnotation uses a guard without WithMethod, which would guard the method
// even if its generated code had lost the option.
func checkAnnotation(server *grpc.Server) error {
	guard, err := idempotency.New(idempotency.NewMemoryStore(), idempotency.GlobalScope())
	if err != nil {
		return err
	}
	defer guard.Close()
	_, unguarded, err := guard.Check(context.Background(), server)
	if len(unguarded) > 0 {
		return fmt.Errorf("not guarded: %v", unguarded)
	}
	return err
}

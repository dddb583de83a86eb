package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/reconcile"
	"github.com/idempotency/idempotency/internal/test/daemon"
	"github.com/idempotency/idempotency/internal/test/testpb"
	"github.com/idempotency/idempotency/internal/test/testredis"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

const (
	// victimVariable holds a Redis address, and makes the test binary a server.
	victimVariable = "IDEMCTL_TEST_VICTIM"
	patience       = 30 * time.Second
	guarded        = testpb.Shop_Guarded_FullMethodName
)

type shop struct {
	testpb.UnimplementedShopServer
	work func()
}

func (s shop) Guarded(context.Context, *testpb.Request) (*testpb.Response, error) {
	s.work()
	return new(testpb.Response), nil
}

func shopServer(guard *idempotency.Guard, work func()) *grpc.Server {
	server := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterShopServer(server, shop{work: work})
	testpb.RegisterDeskServer(server, desk{work: func(context.Context, *testpb.LabelledRequest) error { work(); return nil }})
	return server
}

// serveUntilKilled prints its address, then a line when its handler has
// started. It ends by itself once its standard input closes.
func serveUntilKilled(redisAddr string) {
	guard, err := idempotency.New(idempotency.NewRedisStore(redis.NewClient(&redis.Options{Addr: redisAddr})),
		idempotency.ScopeFromMetadata("x-user-id"), idempotency.WithStoreTimeout(patience),
		idempotency.WithMethod(guarded, &pb.MethodRules{Lease: durationpb.New(time.Second)}),
		idempotency.WithMethod(place, &pb.MethodRules{Lease: durationpb.New(2 * time.Second)}))
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", daemon.Addr(0))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(listener.Addr())
	go func() {
		log.Fatal(shopServer(guard, func() {
			fmt.Println("handling")
			select {}
		}).Serve(listener))
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func placeOrder(ctx context.Context, addr string) error {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx = metadata.AppendToOutgoingContext(ctx, "x-user-id", "ann", "idempotency-key", "cart-42")
	_, err = testpb.NewShopClient(conn).Guarded(ctx, &testpb.Request{Item: "tea"})
	return err
}

// killInMidCall kills a server once the handlers of all calls have started.
func killInMidCall(t *testing.T, redisAddr string, calls ...func(ctx context.Context, addr string) error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	victim := exec.CommandContext(ctx, os.Args[0])
	victim.Env, victim.Stderr = append(os.Environ(), victimVariable+"="+redisAddr), os.Stderr
	_, err := victim.StdinPipe()
	must(t, err)
	stdout, err := victim.StdoutPipe()
	must(t, err)
	must(t, victim.Start())
	defer func() { _ = victim.Wait() }()

	lines := bufio.NewScanner(stdout)
	if !lines.Scan() {
		t.Fatal("the server did not start")
	}
	addr, answered := lines.Text(), make(chan error, len(calls))
	for _, call := range calls {
		go func() { answered <- call(ctx, addr) }()
		if !lines.Scan() {
			t.Fatalf("the handler did not start: %v", <-answered)
		}
	}
	must(t, victim.Process.Kill())
	for range calls {
		if <-answered == nil {
			t.Fatal("a killed server answered")
		}
	}
}

func TestKilledCallIsListedReleasedAndRetried(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	killInMidCall(t, db.Addr, placeOrder)

	var runs atomic.Int64
	guard := newGuard(t, idempotency.NewRedisStore(db.Client()),
		idempotency.WithMethod(guarded, &pb.MethodRules{Wait: durationpb.New(patience)}))
	survivor := serve(t, shopServer(guard, func() { runs.Add(1) }))
	// This retry waits until the lease has lapsed.
	if err := placeOrder(t.Context(), survivor); idempotency.ReasonOf(err) != idempotency.ReasonOutcomeUnknown || runs.Load() != 0 {
		t.Fatalf("the first retry got %v after %d runs", err, runs.Load())
	}

	c := onRedis(t, "redis://"+db.Addr)
	listed := c.runJSON[listed](exitFinding, "list").Abandoned
	byCall := c.runJSON[recordReport](exitOK, "inspect", "-scope", "ann", "-method", guarded, "-key", "cart-42")
	if len(listed) != 1 || listed[0].Name != byCall.Name || byCall.State != reconcile.Abandoned {
		t.Fatalf("list found %+v, and inspect %+v", listed, byCall)
	}
	c.says(exitOK, "state released: the next retry runs was abandoned", "resolve", listed[0].Name, "-as", "released")
	c.says(exitOK, "no calls found", "list")

	if err := placeOrder(t.Context(), survivor); err != nil || runs.Load() != 1 {
		t.Fatalf("the retry got %v after %d runs", err, runs.Load())
	}
	c.says(exitOK, "state succeeded", "inspect", listed[0].Name)
}

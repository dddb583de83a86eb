package idempotency_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/test/testpb"
)

func TestUnguardedCallAllocatesNothing(t *testing.T) {
	guard, err := idempotency.New(idempotency.NewMemoryStore(), idempotency.GlobalScope())
	if err != nil {
		t.Fatal(err)
	}
	defer guard.Close()
	intercept := guard.UnaryServerInterceptor()
	for _, tc := range []struct {
		method  string
		request any
		pairs   []string
	}{
		{plainMethod, book(), nil},
		{disabledMethod, book(), []string{keyEntry, "k"}},
		{readMethod, &testpb.KeyedRequest{PaymentNo: "p"}, []string{keyEntry, "k"}},
	} {
		md := metadata.Pairs(append(tc.pairs, ":authority", "shop.test", "content-type", "application/grpc", userEntry, "user-1")...)
		ctx, info := metadata.NewIncomingContext(t.Context(), md), &grpc.UnaryServerInfo{FullMethod: tc.method}
		equal(t, tc.method+" allocations", testing.AllocsPerRun(1000, func() {
			if response, err := intercept(ctx, tc.request, info, echo); response != tc.request {
				t.Fatal("the handler did not answer:", err)
			}
		}), 0)
	}
}

func liveHeap() int64 {
	var memory runtime.MemStats
	runtime.GC()
	runtime.GC() // a sync.Pool takes two to empty
	runtime.ReadMemStats(&memory)
	return int64(memory.HeapAlloc)
}

var alone = flag.Bool("alone", false, "set by a test that starts a process of its own")

func TestExpiredKeysLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	if !*alone {
		// What other tests hold and free would drown the measurement.
		output, err := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$", "-alone", fmt.Sprint("-full=", *fullSize)).CombinedOutput()
		t.Logf("%s", output)
		equal(t, "the process's error", err, nil)
		return
	}
	keys := 4000
	if *fullSize {
		keys = 100_000
	}
	synctest.Test(t, func(t *testing.T) {
		s := serve(t, setup{rules: "retention: {seconds: 60}"})
		come := func(batch string, n int) (heap int64) {
			for i := range n {
				s.send(fmt.Sprint(batch, i)).ran()
				s.journal.clear()
			}
			return liveHeap()
		}
		expire := func() (heap int64, goroutines int) {
			synctest.Sleep(2 * time.Minute)
			return liveHeap(), runtime.NumGoroutine()
		}
		come("warm", 200)
		baseline, goroutinesBefore := expire()
		full := come("key", keys)
		after, goroutines := expire()
		t.Logf("%d keys held %d bytes, and left %d", keys, full-baseline, after-baseline)
		if after-baseline > 128<<10 || full-baseline < 512<<10 || goroutines > goroutinesBefore {
			t.Errorf("the heap went from %d to %d to %d bytes, and goroutines from %d to %d", baseline, full, after, goroutinesBefore, goroutines)
		}
	})
}

func TestRootPackageLinksNothingOptional(t *testing.T) {
	t.Parallel()
	output, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	linked := strings.Fields(string(output))
	equal(t, "go-redis is listed", slices.Contains(linked, "github.com/redis/go-redis/v9"), true)
	optional := regexp.MustCompile(`miniredis|connectrpc|jackc|lib/pq|^database/sql$|grpc-gateway|opentelemetry|idempotency/ext/|/internal/test/|^testing$`)
	prints(t, slices.DeleteFunc(linked, func(name string) bool { return !optional.MatchString(name) }), "[]")
}

// It is not parallel, because it measures the whole process.
func TestMadeUpMethodNamesAreNotAllKept(t *testing.T) {
	intercept := idempotency.UnaryClientInterceptor(idempotency.SendKeysToAll())
	call := func(from, to int) (heap int64) {
		for i := from; i < to; i++ {
			err := intercept(t.Context(), fmt.Sprintf("/made.Up/M%d", i), book(), nil, nil,
				func(ctx context.Context, _ string, _, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
					equal(t, "keys", len(metadata.ValueFromOutgoingContext(ctx, keyEntry)), 1)
					return nil
				})
			equal(t, "error", err, nil)
		}
		return liveHeap()
	}
	before := call(0, 2000)
	if growth := call(2000, 20_000) - before; growth > 256<<10 {
		t.Errorf("18,000 more names kept %d bytes", growth)
	}
	runtime.KeepAlive(intercept)
}

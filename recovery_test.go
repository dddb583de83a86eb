package idempotency_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/ext/reconcile"
	"github.com/idempotency/idempotency/ext/tokens"
	"github.com/idempotency/idempotency/internal/store"
)

func TestRetryJustAfterAnOutageIsNotToldUnknown(t *testing.T) {
	bubble(t, func(t *testing.T) {
		a, b := servePair(t, setup{}, setup{})
		a.store.inject(func(ctx context.Context, apply func() error) error {
			a.store.fail()
			return loseReply(ctx, apply)
		})
		b.store.fail()
		a.send("k").refused("STORE_UNAVAILABLE")
		time.Sleep(2 * defaultLease)
		b.send("k").refused("STORE_UNAVAILABLE")
		a.store.heal()
		b.store.heal()
		b.send("k").ran()
	})
}

func TestOwnerChangesNothingAfterItsTakerWasTurnedDown(t *testing.T) {
	bubble(t, func(t *testing.T) {
		const rules = "on_abandoned: ON_ABANDONED_RUN_AGAIN"
		a, b := servePair(t,
			setup{rules: rules, handler: taking(t, time.Minute, nil)},
			setup{rules: rules, handler: firstRun(failing(status.Error(codes.NotFound, "gone")))})
		first := a.abandon("k")
		b.send("k").failed(codes.NotFound)
		a.store.heal()
		(<-first).ran()
		b.send("k").ran()
	})
}

func TestResolvedTokenCanBeSpentAgain(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{handler: firstRun(failing(errors.New("half done")))})
		token, _, err := tokens.Issue(metadata.NewIncomingContext(t.Context(), metadata.Pairs(userEntry, "user-1")), s.guard, tokenMethod)
		equal(t, "error", err, nil)
		s.call(keyed(t, token), tokenMethod, book()).failed(codes.Unknown)
		equal(t, "error", reconcile.Resolve(t.Context(), s.guard, s.journal.last().Record, reconcile.Released), nil)
		s.call(keyed(t, token), tokenMethod, book()).ran()
		s.call(keyed(t, token), tokenMethod, book()).refused("DUPLICATE")
	})
}

func TestLockTakenAfterAPauseIsNotUsed(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{})
		s.store.once(func(_ context.Context, read func() error) error {
			defer time.Sleep(time.Hour)
			return read()
		})
		s.call(keyless(t), lockedMethod, transfer("a", "")).refused("RESOURCE_BUSY")
		s.call(keyless(t), lockedMethod, transfer("a", "")).ran().after(0)
	})
}

func TestFenceGrowsPastALateRelease(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{handler: tellingFence})
		fence := func() int64 { return s.call(keyless(t), lockedMethod, transfer("a", "")).ran().response.GetRun() }
		fence()
		var name string
		equal(t, "error", s.store.Store.(store.Lister).List(t.Context(), func(names []string) error {
			name = names[0]
			return nil
		}), nil)
		released, err := s.store.Get(t.Context(), name)
		equal(t, "error", err, nil)
		time.Sleep(time.Hour)
		second := fence()
		time.Sleep(time.Hour)
		s.store.once(func(ctx context.Context, read func() error) error {
			err := read()
			_, _, late := s.store.Store.Swap(ctx, name, nil, released.Value, time.Minute)
			return errors.Join(err, late)
		})
		if third := fence(); third <= second {
			t.Errorf("the fence went from %d to %d", second, third)
		}
	})
}

func TestPanickingStoreLeavesTheKeyUsable(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{outer: interceptors(recovery.UnaryServerInterceptor())})
		s.store.once(func(context.Context, func() error) error { panic("a faulty store") })
		s.send("k").failed(codes.Unknown)
		s.send("k").ran()
	})
}

func TestAbandonedCallNeverRunsUnguardedOnAFlappingStore(t *testing.T) {
	bubble(t, func(t *testing.T) {
		const rules = "on_store_down: ON_STORE_DOWN_RUN_UNGUARDED"
		a, b := servePair(t, setup{rules: rules, handler: hanging(t)}, setup{rules: rules})
		a.abandon("k")
		b.store.fail()
		b.send("other").ran()
		b.store.heal()
		time.Sleep(100 * time.Millisecond) // for its claim to be given back
		b.store.inject(func(_ context.Context, apply func() error) error {
			b.store.fail()
			return apply()
		})
		b.send("k").refused("STORE_UNAVAILABLE")
	})
}

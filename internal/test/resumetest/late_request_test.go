package resumetest

import (
	"context"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/test/testpb"
	rulespb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// lateBank holds up its first request, gives the next ones its answers, and then charges.
type lateBank struct {
	answers []error
	late    string
	charged map[string]bool
}

func newLateBank(answers ...error) *lateBank {
	return &lateBank{answers: answers, charged: map[string]bool{}}
}

// wantOneChargeAfterLanding lets the held-up request arrive, and then retries the call.
func (b *lateBank) wantOneChargeAfterLanding(t *testing.T, call func() error) {
	t.Helper()
	b.charged[b.late] = true
	must(t, call())
	if len(b.charged) != 1 {
		t.Errorf("charged %d times", len(b.charged))
	}
}

func (b *lateBank) answer(key string) (err error) {
	switch {
	case b.late == "":
		b.late, err = key, status.Error(codes.DeadlineExceeded, "held up in a proxy")
	case len(b.answers) > 0:
		err, b.answers = b.answers[0], b.answers[1:]
	default:
		b.charged[key] = true
	}
	return err
}

func (b *lateBank) charge(ctx context.Context) error {
	_, err := idempotency.Step(ctx, "charge", func(_ context.Context, key string) (bool, error) { return true, b.answer(key) })
	return err
}

func (b *lateBank) chargeOrRetry(ctx context.Context) error {
	if err := b.charge(ctx); status.Code(err) != codes.DeadlineExceeded {
		return err
	}
	return b.charge(ctx)
}

func resumableCall(t *testing.T, run func(context.Context) error) func() error {
	return shopWith(t, idempotency.NewMemoryStore(), &rulespb.MethodRules{Resumable: true}, run)
}

func TestLateRequestAfterTwoTriesInOneRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bank := newLateBank(errDeclined)
		call := resumableCall(t, bank.chargeOrRetry)
		_ = call()
		bank.wantOneChargeAfterLanding(t, call)
	})
}

func TestLateRequestOfACalledService(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bank := newLateBank(errDeclined)
		// The payment service tries its step twice, so its caller never sees the doubt.
		payments := resumableShop(t, bank.chargeOrRetry)
		call := resumableCall(t, func(ctx context.Context) error {
			_, err := idempotency.Step(ctx, "pay", func(ctx context.Context, _ string) (*testpb.Response, error) {
				return payments.Guarded(ctx, new(testpb.Request))
			})
			return err
		})
		_ = call()
		bank.wantOneChargeAfterLanding(t, call)
	})
}

func TestLateRequestAfterTheClientsOwnRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bank, retry := newLateBank(errDeclined), idempotency.UnaryClientInterceptor(idempotency.Retry(idempotency.RetryPolicy{}))
		send := func(ctx context.Context, _ string, _, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
			md, _ := metadata.FromOutgoingContext(ctx)
			return bank.answer(md.Get("idempotency-key")[0])
		}
		call := resumableCall(t, func(ctx context.Context) error {
			_, err := idempotency.Step(ctx, "charge", func(ctx context.Context, _ string) (bool, error) {
				return true, retry(ctx, testpb.Shop_Guarded_FullMethodName, new(testpb.Request), new(testpb.Response), nil, send)
			})
			return err
		})
		_ = call()
		bank.wantOneChargeAfterLanding(t, call)
	})
}

func TestLateRequestAfterADecline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bank := newLateBank(errDeclined)
		call := resumableCall(t, bank.charge)
		_ = call()
		if err := call(); !isDecline(err) || idempotency.IsUnfinished(err) {
			t.Errorf("got %v, unfinished %t", err, idempotency.IsUnfinished(err))
		}
		bank.wantOneChargeAfterLanding(t, call)
	})
}

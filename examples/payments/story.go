package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/payments/paymentsv1"
)

// story makes calls, and prints what they and the database say.
type story struct {
	out    io.Writer
	client paymentsv1.PaymentServiceClient
	db     *pgxpool.Pool
	err    error // of its own queries
}

func dial(addr string) (*grpc.ClientConn, error) {
	return grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(idempotency.UnaryClientInterceptor()))
}

func tell(ctx context.Context, out io.Writer, addr string, db *pgxpool.Pool, flushRedis func()) error {
	conn, err := dial(addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := db.Exec(ctx, `INSERT INTO accounts (id, balance) VALUES ('checking', 10000), ('savings', 0)`); err != nil {
		return err
	}
	s := &story{out: out, client: paymentsv1.NewPaymentServiceClient(conn), db: db}
	ctx = metadata.AppendToOutgoingContext(ctx, "x-user-id", "user-1")
	s.uniqueIndex(ctx, flushRedis)
	s.transition(ctx)
	s.lock(ctx)
	s.transaction(ctx)
	return s.err
}

func (s *story) uniqueIndex(ctx context.Context, flushRedis func()) {
	create := func(label string, cents int64) {
		_, err := s.client.CreatePayment(ctx, &paymentsv1.CreatePaymentRequest{PaymentNo: "P-1001", Cents: cents})
		s.say(label, describe(err))
	}
	fmt.Fprintln(s.out, "A payment, under a unique index behind Redis")
	create("create P-1001", 2500)
	create("again", 2500)
	flushRedis()
	create("another amount, Redis flushed", 9900)
	create("the first again, Redis flushed", 2500)
	s.show(ctx, "rows", `SELECT count(*)::text FROM payments`)
}

func (s *story) transition(ctx context.Context) {
	fmt.Fprintln(s.out, "A callback, delivered twice")
	for _, event := range []string{"event-1", "event-2"} {
		_, err := s.client.MarkPaid(ctx, &paymentsv1.MarkPaidRequest{EventId: event, PaymentNo: "P-1001"})
		s.say("as "+event, describe(err))
	}
	s.show(ctx, "status", `SELECT status FROM payments`)
}

func (s *story) lock(ctx context.Context) {
	fmt.Fprintln(s.out, "20 debits of 100 at once, with a lock and a version")
	s.show(ctx, "balance before", `SELECT balance::text FROM accounts WHERE id = 'checking'`)
	var succeeded atomic.Int64
	var debits sync.WaitGroup
	for range 20 {
		debits.Go(func() {
			if _, err := s.client.Debit(ctx, &paymentsv1.DebitRequest{AccountId: "checking", Cents: 100}); err == nil {
				succeeded.Add(1)
			}
		})
	}
	debits.Wait()
	s.say("succeeded", fmt.Sprint(succeeded.Load()))
	s.show(ctx, "balance after", `SELECT balance::text FROM accounts WHERE id = 'checking'`)
}

func (s *story) transaction(ctx context.Context) {
	fmt.Fprintln(s.out, "A transfer of 3000, committed with its record")
	key := idempotency.NewKey()
	for _, label := range []string{"sent", "retried"} {
		receipt, err := s.client.Transfer(ctx, &paymentsv1.TransferRequest{FromAccountId: "checking", ToAccountId: "savings", Cents: 3000}, key)
		s.say(label, fmt.Sprintf("%s, transfer %d", describe(err), receipt.GetTransferId()))
	}
	s.show(ctx, "balances", `SELECT string_agg(id || ' ' || balance, ', ' ORDER BY id) FROM accounts`)
}

func (s *story) say(label, text string) { fmt.Fprintf(s.out, "  %-32s %s\n", label, text) }

func (s *story) show(ctx context.Context, label, query string) {
	var text string
	s.err = errors.Join(s.err, s.db.QueryRow(ctx, query).Scan(&text))
	s.say(label, text)
}

func describe(err error) string {
	if reason := idempotency.ReasonOf(err); reason != "" {
		return fmt.Sprintf("%v (%s)", status.Code(err), reason)
	}
	return status.Code(err).String()
}

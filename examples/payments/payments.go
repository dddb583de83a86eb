package main

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/ext/sqlguard"
)

// CreatePayment relies on a unique index for what Redis has forgotten.
func (s *service) CreatePayment(ctx context.Context, request *paymentsv1.CreatePaymentRequest) (*paymentsv1.Payment, error) {
	number, cents := request.GetPaymentNo(), request.GetCents()
	if err := validate(cents, number); err != nil {
		return nil, err
	}
	_, err := s.db.Exec(ctx, `INSERT INTO payments (payment_no, cents) VALUES ($1, $2)`, number, cents)
	switch err = sqlguard.UniqueIndex(err, "payments_one_per_number"); {
	case errors.Is(err, idempotency.ErrAlreadyDone):
		// The index shows that the number is taken, not that it is this payment's.
		var same bool
		if err := s.db.QueryRow(ctx, `SELECT cents = $2 FROM payments WHERE payment_no = $1`, number, cents).Scan(&same); err != nil {
			return nil, forCaller(err)
		}
		if !same {
			return nil, status.Error(codes.InvalidArgument, "this payment number belongs to a different payment")
		}
		return nil, err
	case err != nil:
		return nil, forCaller(err)
	}
	return &paymentsv1.Payment{PaymentNo: number, Status: "PENDING"}, nil
}

// MarkPaid lets the row's status decide whether the callback has come before.
func (s *service) MarkPaid(ctx context.Context, request *paymentsv1.MarkPaidRequest) (*paymentsv1.Payment, error) {
	number := request.GetPaymentNo()
	if err := validateIDs(number); err != nil {
		return nil, err
	}
	result, err := s.db.Exec(ctx, `UPDATE payments SET status = 'PAID' WHERE payment_no = $1 AND status = 'PENDING'`, number)
	err = sqlguard.Transition(result, err, "PAID", func() (current string, err error) {
		err = s.db.QueryRow(ctx, `SELECT status FROM payments WHERE payment_no = $1`, number).Scan(&current)
		return current, err
	})
	if err != nil {
		return nil, forCaller(err)
	}
	return &paymentsv1.Payment{PaymentNo: number, Status: "PAID"}, nil
}

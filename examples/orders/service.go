package main

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/examples/orders/ordersv1"
)

// errWarehouseClosed is the warehouse's word that it reserved nothing.
var errWarehouseClosed = errors.New("the warehouse is closed")

// orderService has no code for duplicates: orders.proto gives the rules, and
// the guard applies them. Its counters stand in for a database.
type orderService struct {
	ordersv1.UnimplementedOrderServiceServer
	reserve                   func(ctx context.Context, productID string) error
	orders, payments, reviews atomic.Int64
}

func (s *orderService) CreateOrder(ctx context.Context, req *ordersv1.CreateOrderRequest) (*ordersv1.Order, error) {
	if isBlank(req.GetProductId()) || req.GetQuantity() < 1 {
		// This code turns the request down, so the key stays free for a corrected one.
		return nil, status.Error(codes.InvalidArgument, "an order needs a product_id and a quantity of at least 1")
	}
	switch err := s.reserve(ctx, req.GetProductId()); {
	case errors.Is(err, errWarehouseClosed):
		// Nothing happened, which Unavailable alone does not promise.
		return nil, idempotency.Release(status.Error(codes.Unavailable, err.Error()))
	case err != nil:
		// Stock may have been reserved, so every retry gets this error and none runs.
		return nil, status.Error(codes.Internal, "the warehouse did not confirm the order")
	}
	s.orders.Add(1)
	return &ordersv1.Order{Id: newID("order"), ProductId: req.GetProductId(), Quantity: req.GetQuantity()}, nil
}

func (s *orderService) PayOrder(_ context.Context, req *ordersv1.PayOrderRequest) (*ordersv1.Payment, error) {
	if isBlank(req.GetOrderId()) {
		return nil, status.Error(codes.InvalidArgument, "a payment needs an order_id")
	}
	s.payments.Add(1)
	return &ordersv1.Payment{PaymentNo: req.GetPaymentNo(), OrderId: req.GetOrderId()}, nil
}

func (s *orderService) SubmitReview(_ context.Context, req *ordersv1.SubmitReviewRequest) (*ordersv1.Review, error) {
	if isBlank(req.GetProductId()) || isBlank(req.GetText()) {
		return nil, status.Error(codes.InvalidArgument, "a review needs a product_id and a text")
	}
	s.reviews.Add(1)
	return &ordersv1.Review{Id: newID("review"), ProductId: req.GetProductId(), Text: req.GetText()}, nil
}

func isBlank(text string) bool { return strings.TrimSpace(text) == "" }

func newID(kind string) string { return kind + "-" + rand.Text()[:10] }

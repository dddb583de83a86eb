package main

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/idempotencytest"
	"github.com/idempotency/idempotency/ext/reconcile"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/test/testpb"
	"github.com/idempotency/idempotency/internal/test/testredis"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

const place, ship = testpb.Desk_Place_FullMethodName, testpb.Desk_Ship_FullMethodName

var errOutage = status.Error(codes.Unavailable, "secret cause")

type desk struct {
	testpb.UnimplementedDeskServer
	work func(context.Context, *testpb.LabelledRequest) error
}

func (d desk) Place(ctx context.Context, request *testpb.LabelledRequest) (*testpb.Response, error) {
	return &testpb.Response{Text: request.GetAddress()}, d.work(ctx, request)
}

func (d desk) Ship(ctx context.Context, request *testpb.LabelledRequest) (*testpb.Response, error) {
	_, err := idempotency.Step(ctx, "pack", func(context.Context, string) (string, error) { return request.GetAddress(), nil })
	if err == nil {
		_, err = idempotency.Once(ctx, "send sms", func(ctx context.Context) (bool, error) { return true, d.work(ctx, request) })
	}
	return new(testpb.Response), err
}

// order returns a call in which all but the order number starts with "secret".
func order(method, number string) func(context.Context, string) error {
	return func(ctx context.Context, addr string) error {
		conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return err
		}
		defer conn.Close()
		ctx = metadata.AppendToOutgoingContext(ctx, "x-user-id", "secret-caller", "idempotency-key", "secret-key-"+number)
		return conn.Invoke(ctx, method, &testpb.LabelledRequest{OrderNo: number, Address: "secret street"}, new(testpb.Response))
	}
}

// outage is a server whose handlers fail until it is over, and an operator.
type outage struct {
	cli
	db    *testredis.Server
	guard *idempotency.Guard
	addr  string
	over  atomic.Bool
	runs  atomic.Int64
}

func newOutage(t *testing.T) *outage {
	o := &outage{db: testredis.Start(t)}
	o.cli, o.guard = onRedis(t, o.db.Addr), newGuard(t, idempotency.NewRedisStore(o.db.Client()))
	server := grpc.NewServer(grpc.UnaryInterceptor(o.guard.UnaryServerInterceptor()))
	testpb.RegisterDeskServer(server, desk{work: func(context.Context, *testpb.LabelledRequest) error {
		if !o.over.Load() {
			return errOutage
		}
		o.runs.Add(1)
		return nil
	}})
	o.addr = serve(t, server)
	return o
}

func (o *outage) send(want codes.Code, method string, numbers ...string) {
	o.Helper()
	for _, number := range numbers {
		if err := order(method, number)(o.Context(), o.addr); status.Code(err) != want {
			o.Fatalf("the order %s got %v, want %v", number, err, want)
		}
	}
}

// preview returns the command that a preview asks for.
func (c cli) preview(text, line string) []string {
	c.Helper()
	out := c.says(exitFinding, text, strings.Fields(line)...)
	return strings.Fields(line + " " + regexp.MustCompile(`-confirm \w+`).FindString(out))
}

func orderNumbers(views []recordView) (numbers []string) {
	for _, view := range views {
		numbers = append(numbers, view.Labels["order_no"])
	}
	slices.Sort(numbers)
	return numbers
}

// TestRunbook is the walk in docs/operations.md.
func TestRunbook(t *testing.T) {
	t.Parallel()
	o := newOutage(t)
	var failed []string
	for i := range 50 {
		failed = append(failed, fmt.Sprint("A-", 100+i))
	}
	o.send(codes.Unavailable, place, failed...)
	killInMidCall(t, o.db.Addr, order(place, "K-1"), order(place, "K-2"), order(place, "K-3"))
	o.over.Store(true)

	// The killed calls' leases have not lapsed yet.
	o.says(exitFinding, "order_no=K-2", "list")
	found := o.runJSON[listed](exitFinding, "list")
	if !slices.Equal(orderNumbers(found.Abandoned), []string{"K-1", "K-2", "K-3"}) || !slices.Equal(orderNumbers(found.Failed), failed) {
		t.Fatalf("list found %+v", found)
	}

	confirmed := o.preview("to resolve these 50 as released", "resolve -as released -state failed -method idempotency.test.Desk/Place -newer-than 2h")
	o.send(codes.Unavailable, place, failed[0]) // a preview changes nothing
	o.says(exitOK, "resolved 50 of 50 as released", confirmed...)
	o.send(codes.OK, place, failed...)
	o.send(codes.Unknown, place, "K-1", "K-2", "K-3")

	o.says(exitOK, "method "+place+" label order_no=K-", "inspect", found.Abandoned[0].Name)
	o.says(exitOK, "resolved 1 of 1", o.preview("order_no=K-1", "resolve -as succeeded -label order_no=K-1")...)
	for _, left := range o.runJSON[listed](exitFinding, "list").Abandoned {
		o.says(exitOK, "state released", "resolve", left.Name, "-as", "released")
	}
	o.send(codes.AlreadyExists, place, "K-1")
	o.send(codes.OK, place, "K-2", "K-3")
	o.says(exitOK, "no calls found", "list")
	if runs := o.runs.Load(); runs != 52 {
		t.Errorf("%d retries ran, want 52", runs)
	}
}

func TestADumpShowsOnlyLabels(t *testing.T) {
	t.Parallel()
	o := newOutage(t)
	killInMidCall(t, o.db.Addr, order(place, "killed"))
	o.send(codes.Unavailable, place, "failed")
	o.send(codes.Unavailable, ship, "unfinished")
	o.over.Store(true)
	o.send(codes.OK, place, "succeeded")

	client, dump := o.db.Client(), ""
	for _, key := range client.Keys(t.Context(), "*").Val() {
		dump += key + client.Get(t.Context(), key).Val()
	}
	for text, want := range map[string]bool{"killed": true, "failed": true, "unfinished": true, "succeeded": false, "secret": false} {
		if strings.Contains(dump, text) != want {
			t.Errorf("the dump has %q: %v\n%q", text, !want, dump)
		}
	}
}

func TestAConfirmationHoldsOnlyForWhatWasPreviewed(t *testing.T) {
	t.Parallel()
	o := newOutage(t)
	const release, stale = "resolve -as released -state failed", "not those that were previewed"
	o.send(codes.Unavailable, place, "1", "2")
	confirmed := o.preview("these 2", release)
	o.says(exitFinding, stale, append(confirmed, "-as", "succeeded")...)

	// Someone else releases a call, and it fails again.
	o.run(exitOK, o.preview("these 1", release+" -label order_no=1")...)
	o.send(codes.Unavailable, place, "1")
	o.says(exitFinding, stale, confirmed...)

	confirmed = o.preview("these 2", release)
	o.send(codes.Unavailable, place, "3")
	o.says(exitFinding, stale, confirmed...)
	if left := o.runJSON[listed](exitFinding, "list").Failed; len(left) != 3 {
		t.Errorf("the failures are %+v", left)
	}
}

func TestFilters(t *testing.T) {
	t.Parallel()
	o := newOutage(t)
	o.send(codes.Unavailable, place, "3", strings.Repeat("9", 70))
	o.send(codes.Unavailable, ship, "4")
	abandon(t, o.guard, guarded, "of a release whose records had no details")
	for filter, want := range map[string]string{
		"": "1 2 1", "-state=abandoned,unfinished": "1 0 1", "-method=" + place: "0 2 0", "-older-than=0s": "0 2 1", "-newer-than=1h": "0 2 1",
		"-label=order_no=4": "0 0 1", "-label=order_no=" + strings.Repeat("9", 70): "0 1 0",
	} {
		found := o.runJSON[listed](exitFinding, strings.Fields("list "+filter)...)
		if got := fmt.Sprint(len(found.Abandoned), len(found.Failed), len(found.Unfinished)); got != want {
			t.Errorf("list %s found %s, want %s", filter, got, want)
		}
	}
	o.says(exitOK, "no calls found", "list", "-label", "floor=")
	o.says(exitOK, "no calls found", "list", "-older-than", "1h")
	o.says(exitOK, "no calls found", "list", "-newer-than", time.Now().Add(time.Hour).Format(time.RFC3339))
	o.says(exitFinding, "order_no=3", "list", "-label", ` order_no = "3" `, "-state", "Failed, abandoned")
	o.says(exitFinding, "no call that matches", "resolve", "-as", "released", "-job", "billing")
}

func TestUnfinishedCalls(t *testing.T) {
	t.Parallel()
	o := newOutage(t)
	o.send(codes.Unavailable, ship, "again", "sent", "undone")
	o.send(codes.Unavailable, place, "plain")
	o.over.Store(true)
	o.says(exitFinding, "resolved 1 of 4", o.preview("the call has steps", "resolve -as released -newer-than 1h")...)
	o.send(codes.Unknown, ship, "again", "sent", "undone")

	name := o.runJSON[listed](exitFinding, "list", "-label", "order_no=again").Unfinished[0].Name
	o.says(exitOK, `step pack: succeeded step "send sms": in_doubt Unavailable (a Once)`, "inspect", name)
	o.says(exitFinding, "not held up by the step", "resolve", name, "-step", "pack", "-as", "released")
	o.says(exitOK, `"send sms": failed`, "resolve", name, "-step", "send sms", "-as", "released")
	o.run(exitOK, o.preview("these 1", `resolve -label order_no=sent -step "send\x20sms" -as succeeded`)...)
	o.run(exitOK, o.preview("these 1", "resolve -label order_no=undone -as undone")...)
	if o.send(codes.OK, ship, "again", "sent", "undone"); o.runs.Load() != 2 {
		t.Errorf("%d messages were sent, want 2", o.runs.Load())
	}
}

func TestAnErasedCustomersResponseDoesNotComeBack(t *testing.T) {
	t.Parallel()
	o := newOutage(t)
	o.over.Store(true)
	o.send(codes.OK, place, "1", "1")
	o.says(exitOK, "redacted", "redact", "-scope", "secret-caller", "-method", place, "-key", "secret-key-1")
	if o.send(codes.AlreadyExists, place, "1"); o.runs.Load() != 1 {
		t.Errorf("the call ran %d times", o.runs.Load())
	}
	o.says(exitFinding, "only a finished call", "redact", abandon(t, o.guard, guarded, "k"))
}

func TestListTellsLiveCallsFromSilentOnes(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	guard := newGuard(t, idempotency.NewRedisStore(db.Client()), idempotency.WithMethod(guarded, &pb.MethodRules{Lease: durationpb.New(6 * time.Second)}),
		idempotency.WithMethod(place, &pb.MethodRules{Lease: durationpb.New(time.Hour)}))
	c, started, finish, answered := onRedis(t, db.Addr), make(chan struct{}), make(chan struct{}), make(chan error, 1)
	addr := serve(t, shopServer(guard, func() { close(started); <-finish }))
	go func() { answered <- placeOrder(t.Context(), addr) }()
	<-started
	c.says(exitFinding, "running "+guarded, "list", "-state", "running")
	c.says(exitOK, "no calls found", "list")
	close(finish)
	must(t, <-answered)

	idempotencytest.StageRunning(t, guard, idempotencytest.Call{Scope: "ann", Method: place, Key: "k", Request: new(testpb.LabelledRequest)})
	if found := c.runJSON[listed](exitFinding, "list", "-wait", "300ms"); len(found.Running) != 1 {
		t.Errorf("list found %+v", found)
	}
	c.says(exitFinding, "the record is running", "resolve", "-as", "released", "-state", "running")
}

func TestARecordsTextIsPrintedAsText(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	odd := []byte("é\x1b[2J\r\nforged\t\x7f\u009b\u202e\u2028\xff\x9b x=1")
	details := &record.Details{Method: odd, Server: odd, Labels: []*record.Label{{Name: odd, Value: odd}}, Journal: &record.Journal{Steps: []*record.Step{{Name: odd, Code: uint32(codes.Unavailable)}}}}
	claim := record.Record{State: record.Claimed, Retention: time.Hour, Details: details.Encode()}
	must(t, db.Client().Set(t.Context(), "idem:"+someName, claim.Encode(), time.Hour).Err())
	c := onRedis(t, db.Addr)
	for line, code := range map[string]int{"list": exitFinding, "inspect " + someName: exitOK, "resolve -as undone -state " + string(reconcile.Unfinished): exitFinding} {
		for _, form := range []string{"", " -json"} {
			out := c.run(code, strings.Fields(line+form)...)
			unprintable := strings.ContainsFunc(out, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) })
			if unprintable || !utf8.ValidString(out) || strings.Contains(out, "\nforged") || !strings.Contains(out, "é") {
				t.Errorf("%s%s printed %q", line, form, out)
			}
		}
	}
	c.says(exitFinding, `\xff\x9b x=1"="é\x1b[2J`, "list")
}

func TestListGivesNoAllClearOverAnUnreadableRecord(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	must(t, db.Client().Set(t.Context(), "idem:"+someName, "from a newer release", time.Hour).Err())
	onRedis(t, db.Addr).says(exitFinding, "unreadable", "list")
}

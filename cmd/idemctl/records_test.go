package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/idempotencytest"
	"github.com/idempotency/idempotency/ext/jobs"
	"github.com/idempotency/idempotency/ext/pgstore"
	"github.com/idempotency/idempotency/ext/reconcile"
	"github.com/idempotency/idempotency/internal/test/testpb"
	"github.com/idempotency/idempotency/internal/test/testpostgres"
	"github.com/idempotency/idempotency/internal/test/testredis"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// abandon stages a call of ann's and returns its record's name.
func abandon(t *testing.T, guard *idempotency.Guard, method, key string) string {
	t.Helper()
	idempotencytest.StageAbandoned(t, guard, idempotencytest.Call{Scope: "ann", Method: method, Key: key, Request: new(testpb.Request)})
	name, err := reconcile.Name(guard, "ann", method, key)
	must(t, err)
	return name
}

func (c cli) finds(name string, args ...string) {
	c.Helper()
	if got := c.runJSON[recordReport](exitOK, append([]string{"inspect"}, args...)...); got.Name != name {
		c.Errorf("inspect %q found %s, want %s", args, got.Name, name)
	}
}

func TestRecordNamesAsPeopleCopyThem(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	const plain = testpb.Shop_Plain_FullMethodName
	guard := newGuard(t, idempotency.NewRedisStore(db.Client()), idempotency.WithMethod(plain, &pb.MethodRules{Prefix: "idem"}))
	var dashed string
	for i := 0; !strings.HasPrefix(dashed, "-"); i++ {
		dashed = abandon(t, guard, guarded, fmt.Sprint(i))
	}
	c := onRedis(t, db.Addr)
	for _, name := range []string{dashed, abandon(t, guard, testpb.Shop_Custom_FullMethodName, "k"), abandon(t, guard, plain, "k")} {
		for _, form := range []string{"%s", "idem:%s", " %s\n", "record=%s", `"record":"%s",`, `idempotency.record="%s"`} {
			c.finds(name, fmt.Sprintf(form, name), "--timeout=30s")
		}
		c.says(exitOK, "state abandoned", "-redis", db.Addr, "inspect", "--", name)
	}
}

func TestRecordsByCall(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	const plain, custom, composite = testpb.Shop_Plain_FullMethodName, testpb.Shop_Custom_FullMethodName, testpb.Shop_Composite_FullMethodName
	guard := newGuard(t, idempotency.NewRedisStore(db.Client(), idempotency.WithRedisPrefix("shop/")),
		idempotency.WithMethod(plain, &pb.MethodRules{Scope: pb.Scope_SCOPE_SHARED}))
	c := onRedis(t, db.Addr)
	c.stdin = descriptorSet(t, testpb.File_test_testpb_test_proto)
	finds := func(name, line string) {
		t.Helper()
		c.finds(name, strings.Fields("-store-prefix shop/ "+line)...)
	}

	name := abandon(t, guard, guarded, "-k")
	finds(name, "-scope ann -key -k -method idempotency.test.Shop.Guarded")
	finds(name, `-scope ann -key "-k" -method idempotency.test.Shop/Guarded`)
	finds(name, "shop/"+name)
	c.says(exitFinding, `with the prefix "idem:" (-store-prefix)`, "inspect", name)
	c.says(exitOK, `with the prefix "idem:" (-store-prefix)`, "list")

	name = abandon(t, guard, custom, "k")
	finds(name, "-scope ann -key k -prefix custom -method "+custom)
	finds(name, "-scope ann -key k -descriptors - -method "+custom)
	finds(name, "-scope ann -key k -plaintext -server "+serveReflection(t, false)+" -method "+custom)
	c.says(exitFinding, "has no prefix rule", "inspect", "-store-prefix=shop/", "-scope=ann", "-key=k", "-method", custom)

	finds(abandon(t, guard, plain, "k"), "-shared -key k -method "+plain)
	c.says(exitFinding, "keys are not shared", "inspect", "-store-prefix=shop/", "-scope=ann", "-key=k", "-method", plain)

	request := &testpb.CompositeRequest{Tenant: "north", Invoice: &testpb.CompositeRequest_Invoice{Number: 7, Series: []byte("A")}}
	idempotencytest.StageAbandoned(t, guard, idempotencytest.Call{Scope: "ann", Method: composite, Request: request})
	name, err := reconcile.Name(guard, "ann", composite, "north", "7", "A")
	must(t, err)
	finds(name, "-scope ann -key north -key 7 -key A -method "+composite)
	c.says(exitFinding, "invoice.number", "inspect", "-descriptors=-", "-scope=ann", "-key=north/7/A", "-method", composite)

	kind, err := jobs.New[int](guard, jobs.Rules{Name: "billing.charge", Retention: time.Hour, OnError: pb.OnError_ON_ERROR_KEEP})
	must(t, err)
	done := kind.Do(t.Context(), jobs.Message{Scope: "orders", Key: "m1"}, func(context.Context) (int, error) { return 1, nil })
	finds(done.Record, "-job billing.charge -scope orders -key m1")

	c.says(exitUsage, "never guarded", "inspect", "-descriptors=-", "-scope=ann", "-key=k", "-method", testpb.Shop_Disabled_FullMethodName)
	c.says(exitUsage, "no method", "inspect", "-descriptors=-", "-scope=ann", "-key=k", "-method=a.B/C")
}

func TestResolveLeavesRunningAndSucceededCallsAlone(t *testing.T) {
	t.Parallel()
	db := testredis.Start(t)
	guard := newGuard(t, idempotency.NewRedisStore(db.Client()), idempotency.WithMethod(guarded, &pb.MethodRules{Lease: durationpb.New(time.Hour)}))
	c := onRedis(t, db.Addr)

	idempotencytest.StageRunning(t, guard, idempotencytest.Call{Scope: "ann", Method: guarded, Key: "live", Request: new(testpb.Request)})
	if r := c.runJSON[recordReport](exitFinding, "resolve", "-as=released", "-scope=ann", "-key=live", "-method", guarded); r.State != reconcile.Running || r.Refusal == "" {
		t.Errorf("resolving a running call gave %+v", r)
	}
	name := abandon(t, guard, guarded, "k")
	c.says(exitOK, "was abandoned", "resolve", "-as", "Succeeded", name)
	c.says(exitOK, "was succeeded", "resolve", "-as", "succeeded", name)
	c.says(exitFinding, "not resolved the record is succeeded", "resolve", "-as", "released", name)
	c.says(exitFinding, "state absent", "resolve", "-as", "released", someName)
}

// listed is the JSON form of a list.
type listed struct{ Abandoned, Failed, Unfinished, Running []recordView }

// listsAndResolves stages calls in store, which c must reach.
func listsAndResolves(c cli, store idempotency.Store, calls int, flags ...string) {
	c.Helper()
	guard := newGuard(c.T, store)
	var want, got []string
	for i := range calls {
		want = append(want, abandon(c.T, guard, guarded, fmt.Sprint(i)))
	}
	c.says(exitOK, "state released", append(flags, "resolve", "-as", "released", want[0])...)
	for _, record := range c.runJSON[listed](exitFinding, append(flags, "list")...).Abandoned {
		got = append(got, record.Name)
	}
	if want = slices.Sorted(slices.Values(want[1:])); !slices.Equal(got, want) {
		c.Errorf("list found %q, want %q", got, want)
	}
	c.says(exitFinding, "RECORD STATE METHOD STARTED EXPIRES IN CODE STEP LABELS "+want[0]+" abandoned", append(flags, "list")...)
}

func TestPostgres(t *testing.T) {
	t.Parallel()
	url := testpostgres.Start(t)
	pool, err := pgxpool.New(t.Context(), url)
	must(t, err)
	t.Cleanup(pool.Close)
	store := pgstore.New(pool, pgstore.WithTable("records"))
	must(t, store.Migrate(t.Context()))
	c := cli{T: t, variables: map[string]string{postgresVariable: url}}
	listsAndResolves(c, store, 5, "-table=records")
	c.says(exitTrouble, "does not exist", "list")
}

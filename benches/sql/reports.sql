-- name: monthly-revenue
select date_trunc('month', o_orderdate::timestamp) as month, count(*), sum(o_totalprice)
from orders
group by 1
order by 1;

-- name: distinct-buyers
select o_orderpriority, count(distinct o_custkey) as buyers, count(distinct o_clerk) as clerks
from orders
group by o_orderpriority
order by o_orderpriority;

-- name: top-parts
select l_partkey, sum(l_extendedprice) as revenue, count(*)
from lineitem
group by l_partkey
order by revenue desc, l_partkey
limit 20;

-- name: dearest-lines
select l_orderkey, l_linenumber, l_extendedprice, l_shipmode
from lineitem
where l_returnflag <> 'R'
order by l_extendedprice desc, l_orderkey, l_linenumber
limit 50;

-- name: shipping-delay
select l_shipmode,
       avg(l_receiptdate - l_shipdate) as days,
       count(*) filter (where l_receiptdate > l_commitdate) as late,
       max(l_receiptdate - l_commitdate) as worst
from lineitem
group by l_shipmode
order by l_shipmode;

-- name: region-rollup
select r_name, n_name, count(*), sum(o_totalprice)
from orders
join customer on c_custkey = o_custkey
join nation on n_nationkey = c_nationkey
join region on r_regionkey = n_regionkey
group by rollup (r_name, n_name)
order by r_name nulls last, n_name nulls last;

-- name: best-customers
select c_nationkey, c_custkey, spent, place
from (
    select c_nationkey, c_custkey, sum(o_totalprice) as spent,
           rank() over (partition by c_nationkey order by sum(o_totalprice) desc) as place
    from customer
    join orders on o_custkey = c_custkey
    group by c_nationkey, c_custkey
) as ranked
where place <= 3
order by c_nationkey, place, c_custkey;

-- name: running-total
with daily as (
    select l_shipdate, sum(l_extendedprice * (1 - l_discount)) as revenue
    from lineitem
    where l_shipdate >= date '1997-01-01'
    group by l_shipdate
)
select l_shipdate, revenue, sum(revenue) over (order by l_shipdate) as so_far
from daily
order by l_shipdate;

-- name: comment-search
select l_shipinstruct, count(*)
from lineitem
where l_comment like '%final%deposits%'
group by l_shipinstruct
order by l_shipinstruct;

-- name: lapsed-customers
select c_mktsegment, count(*), avg(c_acctbal)
from customer
where c_custkey in (select o_custkey from orders where o_orderdate < date '1994-01-01')
  and not exists (
      select 1 from orders where o_custkey = c_custkey and o_orderdate >= date '1997-01-01'
  )
group by c_mktsegment
order by c_mktsegment;

-- name: brand-margin
select p_brand, sum(l_extendedprice * (1 - l_discount) - ps_supplycost * l_quantity) as margin
from lineitem
join partsupp on ps_partkey = l_partkey and ps_suppkey = l_suppkey
join part on p_partkey = l_partkey
where l_shipdate between date '1996-01-01' and date '1996-06-30'
group by p_brand
order by p_brand;

-- name: order-sizes
select lines, count(*) as orders, avg(quantity) as quantity
from (
    select l_orderkey, count(*) as lines, sum(l_quantity) as quantity
    from lineitem
    group by l_orderkey
) as sizes
group by lines
order by lines;

-- name: trade-by-region
select seller.n_regionkey, buyer.n_regionkey, count(*), sum(l_extendedprice)
from lineitem
join orders on o_orderkey = l_orderkey
join customer on c_custkey = o_custkey
join supplier on s_suppkey = l_suppkey
join nation as buyer on buyer.n_nationkey = c_nationkey
join nation as seller on seller.n_nationkey = s_nationkey
where o_orderpriority = '1-URGENT'
group by 1, 2
order by 1, 2;

-- name: repeat-parts
select count(*)
from (
    select l_partkey from lineitem where l_shipmode = 'AIR' and l_quantity > 45
    intersect
    select l_partkey from lineitem where l_shipmode = 'RAIL' and l_discount = 0.10
) as both_ways;

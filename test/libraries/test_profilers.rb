# frozen_string_literal: true

require "gvltools"
require "stackprof"
require "vernier"
require_relative "guide"
require_relative "native_helper"

# Profilers look at the VM from signal handlers and event hooks.
class TestProfilers < NativeTest
  WORKERS = %w[first_worker second_worker third_worker].freeze

  %i[cpu wall].each do |mode|
    compare "stackprof finds each strand's work in #{mode} mode" do
      # In wall mode it samples only the thread that started it.
      profiles = WORKERS.map do |name|
        strand do
          busy = strand { 20.times { compute(10_000) || sleep(0) } }
          StackProf.run(mode:, interval: 200) { send(name) { compute(2_000_000) } }.tap { busy.join }
        end.value
      end
      assert_equal(WORKERS.map { |name| [name] }, profiles.map { |profile| WORKERS & profile[:frames].values.map { |frame| frame[:name][/\w+\z/] } })
    end
  end

  compare "stackprof counts each strand's allocations" do
    profile = StackProf.run(mode: :object) { each_worker { |index| allocate((index + 1) * 1000) } }
    totals = profile[:frames].values.to_h { |frame| [frame[:name][/\w+\z/], frame[:total_samples]] }
    assert_equal([1000, 2000, 3000], totals.values_at(*WORKERS).map { |count| count.round(-3) })
  end

  compare "Vernier counts each strand's allocations" do
    result = Vernier.profile(allocation_interval: 1) { each_worker { |index| allocate((index + 1) * 1000) } }
    totals = workers_in(result, result.threads.values.flat_map { |thread| thread[:allocations][:samples] }).tally
    assert_equal([1000, 2000, 3000], WORKERS.map { |name| totals.fetch(name, 0).round(-3) })
  end

  compare "Vernier samples each strand's work, among many that start and allocate" do
    result = Vernier.profile(interval: 100) do
      each_worker { 10.times { compute(200_000) || strands(20) { Array.new(20) { "x" * 2000 } }.each(&:join) } }
    end
    assert_equal WORKERS, workers_in(result, result.threads.values.flat_map { |thread| thread[:samples] }).uniq.sort
    assert_includes result.to_firefox, "second_worker"
  end

  test "Vernier gives each light thread its own work and its own wait" do
    threads = nil
    result = Vernier.profile(interval: 100) do
      threads = [Thread::Light.new { first_worker { compute(2_000_000) } }, Thread::Light.new { second_worker { sleep 0.05 } }].each(&:join)
    end
    rows = result.threads.values_at(*threads.map(&:object_id))
    assert_equal([%w[first_worker], %w[second_worker]], rows.map { |row| workers_in(result, row[:samples]).uniq })
    Thread::Light.scheduler.thread.kill.join
  end

  compare "gvltools sees each strand wait for the GVL" do
    GVLTools::LocalTimer.enable
    requests = Thread::Queue.new
    rival = Thread.new { compute while requests.pop }
    waited = strands(3) do
      before = GVLTools::LocalTimer.monotonic_time
      10.times do
        requests << true
        sleep 0.001
      end
      GVLTools::LocalTimer.monotonic_time > before
    end
    assert_equal [true] * 3, waited.map(&:value)
    requests.close && rival.join
  end

  compare "the guide's sampler finds where each strand waits", ["threads", "light threads", "fibers"] do
    Guide.run("Profile")
    gate = Thread::Queue.new
    waiters = %w[first_worker first_worker second_worker].map { |name| strand { send(name) { gate.pop } } }
    wait_until { gate.num_waiting == 3 }
    counts = Thread.new { sample_threads(5) }.value.to_h.transform_keys { |stack| stack.join[/\w+_worker/] }
    gate.close
    waiters.each(&:join)
    assert_equal({ "first_worker" => 10, "second_worker" => 5 }, counts.except(nil))
  end

  private

  def first_worker = yield
  def second_worker = yield
  def third_worker = yield

  def each_worker
    everyone = meeting(WORKERS.size)
    strands(WORKERS.size) do |index|
      everyone.call
      send(WORKERS[index]) { yield index }
    end.each(&:join)
  end

  def allocate(count)
    count.times do |turn|
      Object.new
      sleep 0 if (turn % 500).zero?
    end
  end

  def workers_in(result, samples) = samples.flat_map { |sample| result.stack(sample).frames.map { |frame| frame.label[/\w+\z/] } & WORKERS }
end

# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerCachedRead < BuiltinSchedulerTest
  # The usual way makes an IO. A read that ends a fiber's turn takes it too.
  def makes_no_io?
    was_disabled = GC.disable
    3.times.any? do
      before = ObjectSpace.count_objects[:T_FILE]
      yield
      ObjectSpace.count_objects[:T_FILE] == before
    end
  ensure
    GC.enable unless was_disabled
  end

  def test_a_small_file_is_read_without_an_io
    { 0 => false, 1 => true, 4096 => true, (4 << 20) - 1 => true, 4 << 20 => false }.each do |size, expected|
      with_file("x" * size) do |path|
        seen = scheduled { [File, IO].product(%i[read binread]).map { |klass, name| start { makes_no_io? { klass.send(name, path) } }.value } }
        assert_equal [expected] * 4, seen, "#{size} bytes"
      end
    end
  end

  def test_a_path_object_takes_the_shortcut_too
    with_file("text") do |path|
      object = Struct.new(:to_path).new(path)
      assert_equal([true, true], scheduled { %i[read binread].map { |name| makes_no_io? { File.send(name, object) } } })
    end
  end

  def test_content_and_encoding
    [0, 1, 4095, 4096, 100_000, (4 << 20) - 1, 4 << 20].each do |size|
      content = Random.new(size).bytes(size)
      with_file(content) do |path|
        assert_like_threads([[true, Encoding.default_external, false], [true, Encoding::BINARY, false]] * 2) do
          [File, IO].product(%i[read binread]).map do |klass, name|
            klass.send(name, path).then { |text| [text.b == content, text.encoding, text.frozen?] }
          end
        end
      end
    end
  end

  def test_a_file_that_is_cached_in_part_or_not_at_all
    content = Random.new(1).bytes(3_000_000)
    with_file(content) do |path|
      assert_like_threads([true, true]) do
        [0, 2 << 20].map do |cached|
          File.open(path) { |file| file.fsync && file.advise(:dontneed, cached) }
          File.binread(path) == content
        end
      end
    end
  end

  def test_files_whose_size_is_not_their_length
    paths = %w[/proc/version /sys/devices/system/cpu/online /dev/null].select { |path| File.readable?(path) }
    assert_in_fibers(paths.map { |path| File.read(path) }) { paths.map { |path| File.read(path) } }
  end

  def test_errors
    with_file("text") do |path|
      assert_like_threads([Errno::ENOENT, Errno::EISDIR, Errno::ENOTDIR, ArgumentError, TypeError]) do
        ["#{path}.missing", File.dirname(path), "#{path}/", "#{path}\0", nil].map { |name| outcome { File.read(name) } }
      end
    end
  end

  def test_the_path_is_asked_for_once
    with_file("text") do |path|
      assert_like_threads([["text", 1], [Errno::ENOENT, 1]]) do
        [path, "#{path}.missing"].map do |name|
          asked = 0
          object = Object.new.tap { |it| it.define_singleton_method(:to_path) { (asked += 1) && name } }
          [outcome { File.read(object) }, asked]
        end
      end
    end
  end

  def test_the_callers_arguments_are_left_alone
    with_file("text") do |path|
      object = Struct.new(:to_path).new(path)
      assert_like_threads(["text", true]) do
        call = File.to_enum(:read, object)
        [call.each { nil }, call.inspect.include?("to_path=")]
      end
    end
  end

  def test_to_path_may_fork
    with_file("text") do |path|
      assert_program(<<~RUBY, %w[text text])
        object = Object.new
        object.define_singleton_method(:to_path) { fork&.then { |pid| Process.wait(pid) }; #{path.dump} }
        Fiber.schedule { puts File.read(object) }
      RUBY
    end
  end

  def test_default_encodings_and_commands
    with_file("\xe9".b) do |path|
      # Since 4.0, IO.read runs no commands.
      assert_program(<<~RUBY, ["[195, 169]", "ArgumentError", "file", RUBY_VERSION >= "4" ? "file" : "command"])
        $VERBOSE = nil
        Dir.chdir(#{File.dirname(path).dump})
        File.write("|echo command", "file")
        Fiber.schedule do
          Encoding.default_external, Encoding.default_internal = "ISO-8859-1", "UTF-8"
          p File.read("file").bytes
          Encoding.default_external, Encoding.default_internal = "UTF-16LE", nil
          seen = (File.read("file") rescue $!.class)
          Encoding.default_external = "UTF-8"
          puts seen, File.read("|echo command"), IO.read("|echo command")
        end
      RUBY
    end
  end

  def test_overrides_see_the_read
    with_file("text") do |path|
      scheduler = logging_scheduler
      scheduled(scheduler) { File.read(path) }
      assert_equal %i[io_read io_close], scheduler.calls & %i[io_read io_close]
    end
  end

  def test_a_loop_of_reads_starves_nobody
    with_file("text") do |path|
      assert_in_fibers(Timeout::Error) { outcome { Timeout.timeout(0.02) { loop { File.read(path) } } } }
    end
  end
end
